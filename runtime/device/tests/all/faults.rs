use sinter_device::{Buffer, Device, Emulator, Launch};

use crate::{HEADERS, launch, run, source, upload};

#[test]
fn faults_are_errors_that_name_the_kernel_and_leave_the_emulator_usable() {
    let cases = [
        ("out[64 + t] = 1;", "from an allocation of 256 bytes"),
        ("shared[256 + t] = 1;", "from shared memory of 1024 bytes"),
        ("*(Words4*)out = *(const Words4*)(in + 1);", "misaligned"),
        ("out[t] = ((const Words2*)(in + 1))->w[0];", "misaligned"),
        ("copy_async(shared, in + 1);", "misaligned"),
        ("copy_async(shared, in + 64);", "out of bounds"),
        ("copy_async(out, in);", "outside the 1024 bytes"),
        ("u32 m[4]; load_matrices(m, shared + 2);", "misaligned"),
        ("if (t < 32) sync_block();\nelse sync_block();", "divergent barrier"),
        ("if (t == 5) sync_block(); else sync_warp();", "deadlock"),
        ("if (t < 32) sync_threads<1>(64);", "deadlock: 32 threads wait at SyncThreads"),
        ("if (t % 2 == 0) sync_threads<1>(32);", "parts of warps"),
        ("await_count(in, 1);", "deadlock: 64 threads wait at Poll"),
        ("if (t == 5) return; float c[4] = {}; u32 a[4] = {}; mma(c, a, 0, 0);", "needs all 32 lanes"),
    ];
    let emulator = Emulator::new();
    let sources: Vec<_> = cases.iter().enumerate().map(|(i, case)| source(&format!("case{i}"), case.0)).collect();
    let (input, output) = (upload(&emulator, &[0; 64]), upload(&emulator, &[0; 64]));
    for (i, kernel) in emulator.compile(HEADERS, &sources).unwrap().into_iter().enumerate() {
        let error = emulator.launch(&launch(kernel, 2, 64, input, output)).expect_err(cases[i].0).0;
        assert!(error.contains(cases[i].1) && error.contains(&format!("kernel case{i}:")), "{error}");
    }
    assert_eq!(run(&emulator, "out[t] = t;", 2, &[], 2).unwrap(), [0, 1]);
}

#[test]
fn missing_waits_and_barriers_read_poison() {
    let emulator = Emulator::new();
    let body = "shared[4] = 1; copy_async(shared, in); commit_copies(); copy_async(shared + 4, in); commit_copies();
                wait_copies<1>(); out[0] = shared[0]; out[1] = shared[4];";
    assert_eq!(run(&emulator, body, 1, &[9; 4], 3).unwrap(), [9, u32::MAX, u32::MAX]);
    let body = "shared[t] = t; sync_warp(); out[t] = shared[t ^ 32];";
    assert_eq!(run(&emulator, body, 64, &[], 64).unwrap().iter().filter(|&&word| word == u32::MAX).count(), 32);
}

#[test]
fn launches_and_copies_are_checked() {
    let emulator = Emulator::with_memory(1000);
    let kernel = emulator.compile(HEADERS, &[source("idle", "")]).unwrap()[0];
    let refusal = |launch: Launch| emulator.launch(&launch).unwrap_err().0;
    assert!(
        refusal(Launch { dependent: true, ..launch(kernel, 1, 32, Buffer::EMPTY, Buffer::EMPTY) }).contains("pdl_wait")
    );
    let bodies =
        [("spare", "if (block_x() == 0) pdl_wait();"), ("hasty", "if (block_x() == 0) pdl_wait(); sync_block();")];
    let kernels = emulator.compile(HEADERS, &bodies.map(|(name, body)| source(name, body))).unwrap();
    emulator.launch(&Launch { dependent: true, ..launch(kernels[0], 2, 32, Buffer::EMPTY, Buffer::EMPTY) }).unwrap();
    assert!(
        refusal(Launch { dependent: true, ..launch(kernels[1], 2, 32, Buffer::EMPTY, Buffer::EMPTY) })
            .contains("block (1, 0)")
    );
    assert!(
        refusal(Launch {
            args: vec![Buffer::<u8>::EMPTY.into()],
            ..launch(kernel, 1, 32, Buffer::EMPTY, Buffer::EMPTY)
        })
        .contains("2 arguments")
    );
    assert!(
        refusal(Launch { shared_bytes: 100 << 10, ..launch(kernel, 1, 32, Buffer::EMPTY, Buffer::EMPTY) })
            .contains("shared memory")
    );
    let buffer = emulator.alloc(600).unwrap();
    assert!(emulator.alloc(600).is_err());
    assert!(emulator.upload(buffer.slice(1..), &[0; 600]).is_err());
    let dropped = emulator.alloc_host(64).unwrap().buffer();
    assert!(emulator.copy(buffer, dropped).is_err());
}
