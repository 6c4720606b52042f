use sinter_codegen::{HEADERS, emit_launches};
use sinter_device::Nvrtc;
use sinter_lowering::schedule::*;

use crate::attention::{latent, shape, summarised, windowed, with_sinks};
use crate::delta_rule::PLAIN;
use crate::rig::{operands, skip, sources};

fn full_size_ops(sm: u32) -> Vec<OpLaunches> {
    let decode = Context {
        task_limits: None,
        decode: true,
        max_rows: 8,
        multiprocessors: 132,
        wgmma: sm == 90,
        page_tokens: 256,
        pages_per_sequence: 1024,
    };
    let prefill = Context { decode: false, max_rows: 8192, ..decode };
    let mut ops = vec![
        sample(&decode, 248_320, Arg::Step, operands()),
        sample(&decode, 262_144, Arg::Step, operands()),
        delta_chunks(&prefill, &PLAIN, operands()),
        delta_chunks(&prefill, &DeltaShape { value_size: 80, has_delta: false, ..PLAIN }, operands()),
        delta_chunks(&Context { max_rows: 4096, ..prefill }, &DeltaShape { channel_decay: true, ..PLAIN }, operands()),
    ];
    for context in [decode, prefill] {
        ops.push(select_blocks(&context, &crate::select_blocks::shape(4, 128, 4, 512), operands()));
        let weighted = SelectShape { is_weighted: true, ..crate::select_blocks::shape(64, 128, 4, 512) };
        ops.push(select_blocks(&context, &weighted, operands()));
        for shape in [
            shape(24, 2, 256, Some((4, 512))),
            shape(16, 2, 256, None),
            shape(9, 3, 64, None),
            with_sinks(windowed(128, shape(64, 8, 64, None))),
            windowed(1024, shape(32, 16, 256, None)),
            shape(32, 4, 512, None),
            latent(512, shape(128, 1, 576, None)),
            latent(512, shape(64, 1, 512, Some((4, 512)))),
            summarised(64, 512, 128, (4, 512)),
        ] {
            ops.push(attention(&context, &shape, operands()));
        }
    }
    ops.into_iter().map(Result::unwrap).collect()
}

#[test]
fn full_sizes_fit_in_shared_memory_and_scratch() {
    for op in [86, 90].into_iter().flat_map(full_size_ops) {
        assert!(op.scratch_bytes < 300 << 20);
        assert!(op.launches.iter().all(|launch| launch.shared_bytes <= 99 << 10));
    }
}

#[test]
#[ignore = "a sweep, which CI runs"]
fn full_sizes_fit_in_registers_on_every_target() {
    let nvrtc = match Nvrtc::find() {
        Ok(nvrtc) => nvrtc,
        Err(error) => return skip("nvrtc", error),
    };
    let mut spills = Vec::new();
    for sm in [86, 89, 90, 120] {
        for (index, kernels) in full_size_ops(sm).iter().map(|op| sources(&emit_launches(&op.launches).0)).enumerate() {
            let cubins = nvrtc.compile(HEADERS, &kernels, sm).unwrap_or_else(|error| panic!("{error}"));
            for (kernel, cubin) in kernels.iter().zip(cubins) {
                let what = format!("{} of op {index} on sm_{sm}", kernel.name);
                println!("{what}: {} registers", cubin.registers);
                if cubin.spill_bytes + cubin.stack_bytes > 0 {
                    spills.push(format!("{what}: {} bytes spilled, {} of stack", cubin.spill_bytes, cubin.stack_bytes));
                }
            }
        }
    }
    assert!(spills.is_empty(), "{spills:#?}");
}
