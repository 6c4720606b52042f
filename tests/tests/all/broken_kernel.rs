//! `check` passes the kernels as they are generated, and names the first one that has been tampered with.

use std::path::Path;

use sinter_backend::{check_kernels, check_kernels_once, load_on};
use sinter_device::{
    Buffer, Command, Device, DeviceError, DeviceInfo, Emulator, GraphId, Headers, HostMemory, KernelId, KernelSource,
    Launch,
};
use sinter_engine::EngineOptions;
use sinter_tools::{CheckOptions, CheckReport, check};
use sinter_weights::{Model, ModelOptions};

type Result<T> = std::result::Result<T, DeviceError>;

/// The emulator, with a text put into each kernel whose name has a prefix: a function after the includes, or a
/// statement before the call of the skeleton.
struct Tampering {
    emulator: Emulator,
    prefix: &'static str,
    text: &'static str,
}

impl Device for Tampering {
    fn compile(&self, headers: &Headers, kernels: &[KernelSource]) -> Result<Vec<KernelId>> {
        let mut kernels = kernels.to_vec();
        for kernel in kernels.iter_mut().filter(|kernel| kernel.name.starts_with(self.prefix)) {
            let (statement, mark) = (self.text.ends_with(';'), format!("::{}::run<", self.prefix));
            kernel.text = match statement {
                true => kernel.text.replacen(&mark, &format!("{} {mark}", self.text), 1),
                false => kernel.text.replacen("_ns {", &format!("_ns {{\n{}", self.text), 1),
            };
        }
        self.emulator.compile(headers, &kernels)
    }

    fn info(&self) -> Result<DeviceInfo> {
        self.emulator.info()
    }

    fn alloc(&self, bytes: u64) -> Result<Buffer> {
        self.emulator.alloc(bytes)
    }

    fn free(&self, buffer: Buffer) -> Result<()> {
        self.emulator.free(buffer)
    }

    fn alloc_host(&self, bytes: u64) -> Result<HostMemory> {
        self.emulator.alloc_host(bytes)
    }

    fn upload(&self, to: Buffer, from: &[u8]) -> Result<()> {
        self.emulator.upload(to, from)
    }

    fn download(&self, to: &mut [u8], from: Buffer) -> Result<()> {
        self.emulator.download(to, from)
    }

    fn copy(&self, to: Buffer, from: Buffer) -> Result<()> {
        self.emulator.copy(to, from)
    }

    fn zero(&self, to: Buffer) -> Result<()> {
        self.emulator.zero(to)
    }

    fn launch(&self, launch: &Launch) -> Result<()> {
        self.emulator.launch(launch)
    }

    fn capture(&self, commands: &[Command]) -> Result<GraphId> {
        self.emulator.capture(commands)
    }

    fn replay(&self, graph: GraphId) -> Result<()> {
        self.emulator.replay(graph)
    }

    fn synchronize(&self) -> Result<()> {
        self.emulator.synchronize()
    }

    fn time(&self, commands: &[Command]) -> Result<Vec<f64>> {
        self.emulator.time(commands)
    }
}

fn check_on(device: Box<dyn Device>) -> CheckReport {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("golden/flash-next-fp4-local");
    let model = Model::open(&folder, &ModelOptions::default()).unwrap();
    let options = EngineOptions { context_tokens: Some(128), ..EngineOptions::default() };
    let mut executor = load_on(device, &model, &options).unwrap();
    let options = CheckOptions { tokens: 20, decode_steps: 3, ..CheckOptions::default() };
    check(&model.graph, &*model.weights, &mut *executor, &options).unwrap()
}

#[test]
fn check_passes_the_generated_kernels() {
    let report = check_on(Box::new(Emulator::new()));
    assert!(report.passed(), "{report}");
}

#[test]
fn check_names_a_kernel_whose_stores_are_five_percent_off() {
    let text = "template <class T> DEVICE void store(T* to, float value) { ::store(to, 1.05f * value); }";
    let report = check_on(Box::new(Tampering { emulator: Emulator::new(), prefix: "delta_step", text }));
    let path = report.first_difference().unwrap_or_else(|| panic!("{report}"));
    assert!(!report.passed() && path.contains("layers.0.") && path.contains("linear_attn"), "{report}");
    assert!(report.to_string().contains(&format!("the first difference is in {path}, written in ")), "{report}");
}

#[test]
fn check_names_a_kernel_that_goes_wrong_only_in_ragged_steps() {
    let text = "pdl_wait(); return;";
    let report = check_on(Box::new(Tampering { emulator: Emulator::new(), prefix: "delta_rows", text }));
    assert!(!report.passed() && report.to_string().contains(", written in ragged"), "{report}");
}

#[test]
fn check_names_a_kernel_that_goes_wrong_only_in_batches() {
    let text = "DEVICE int block_y() { return 0; }";
    let report = check_on(Box::new(Tampering { emulator: Emulator::new(), prefix: "delta_step", text }));
    assert!(!report.passed() && report.to_string().contains(", written in batch"), "{report}");
}

#[test]
fn the_first_start_checks_the_kernels_and_remembers_only_a_pass() {
    let text = "template <class T> DEVICE void store(T* to, float value) { ::store(to, 1.05f * value); }";
    // It has the identity of the sound emulator.
    let broken = || Box::new(Tampering { emulator: Emulator::new(), prefix: "delta_step", text });
    let error = check_kernels(broken(), &Default::default()).unwrap_err().0;
    assert!(error.contains("mixers.recurrent") && error.contains("kernel delta_step"), "{error}");
    assert!(check_kernels_once(broken(), &Default::default()).is_err());
    check_kernels_once(Box::new(Emulator::new()), &Default::default()).unwrap();
    check_kernels_once(broken(), &Default::default()).unwrap();
}
