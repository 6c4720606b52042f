//! Runs the files of `tests/filetests/`. Its `README.md` describes them.

use std::fs;
use std::path::{Path, PathBuf};

use sinter_device::Emulator;
use sinter_ir::{ElaborateOptions, Library};
use sinter_lowering::schedule::{self, Arg, Kernel, Release, Schedule};
use sinter_lowering::{CompileOptions, Ir, LoweringError, Partition, Plan, Snapshot, Target, lower_observed};
use sinter_weights::Model;

use crate::lowering::assert_checks;

const EXPECTED: &str = "// ---- expected\n";

struct FileTest {
    path: PathBuf,
    /// All that comes before the expectations.
    source: String,
    expected: String,
}

fn file_tests() -> Vec<FileTest> {
    let list = |folder: &Path| Vec::from_iter(fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()));
    let folders = list(&Path::new(env!("CARGO_MANIFEST_DIR")).join("filetests"));
    let read = |path: PathBuf| {
        let text = fs::read_to_string(&path).unwrap().replace("\r\n", "\n");
        let (source, expected) = text.split_once(EXPECTED).unwrap_or((&text, ""));
        FileTest { source: source.into(), expected: expected.into(), path }
    };
    let tests = Vec::from_iter(folders.iter().filter(|path| path.is_dir()).flat_map(|folder| list(folder)).map(read));
    assert!(!tests.is_empty());
    tests
}

impl FileTest {
    /// Each `//! key: value` line.
    fn directives(&self) -> impl Iterator<Item = (&str, &str)> {
        let lines = self.source.lines().filter_map(|line| line.strip_prefix("//! "));
        lines.map(|line| line.split_once(": ").unwrap_or_else(|| panic!("{:?}: expected `key: value`", self.path)))
    }

    fn model(&self) -> Model {
        let mut library = Library::new();
        sinter_models::FILES.iter().for_each(|(path, text)| library.add(path, text));
        library.add("test.ron", &self.source);
        let wanted =
            ElaborateOptions { graph: Some("test.ron".into()), entries: vec!["*".into()], ..Default::default() };
        let graph = library.elaborate(&Default::default(), &wanted);
        Model::with_random_weights(graph.unwrap_or_else(|error| panic!("{:?}: {error}", self.path)), 0, |_, _| 0)
            .unwrap()
    }

    /// What each `show` and `corrupt` prints, under the options that come before it.
    fn output(&self) -> String {
        let (model, mut output) = (self.model(), String::new());
        let mut options = CompileOptions {
            sm: 86,
            multiprocessors: 8,
            chunk_tokens: 256,
            context_tokens: 4096,
            ..Default::default()
        };
        for (key, value) in self.directives() {
            let mut print = |text: Result<String, LoweringError>| {
                output += &format!("== {key} {value}\n{}", text.unwrap_or_else(|error| format!("error: {error}\n")));
            };
            match (key, value) {
                ("target", _) => options.sm = value.trim_start_matches("sm_").parse().unwrap(),
                ("multiprocessors", _) => options.multiprocessors = value.parse().unwrap(),
                ("without", _) => options.disabled_passes.push(value.into()),
                ("with", "offload_experts") => options.offload_experts = true,
                ("with", "cpu_experts") => options.cpu_experts = true,
                ("with", "replay_routing") => options.replay_routing = true,
                ("with", "fp8_kv_cache") => options.fp8_kv_cache = true,
                ("with", "cut_layers") => options.cut_layers = true,
                ("with", "persistent") => options.persistent = Some(true),
                ("show", _) => print(show(&model, &options, value)),
                ("corrupt", _) => print(corrupt(&model, &options, value).map(|()| panic!("{value} was accepted"))),
                ("run without", _) => {}
                _ => panic!("{:?}: unknown directive {key}: {value}", self.path),
            }
        }
        output.lines().map(|line| format!("// {line}").trim_end().to_owned() + "\n").collect()
    }
}

fn compile(
    model: &Model,
    options: &CompileOptions,
    observe: &mut dyn FnMut(Snapshot),
) -> Result<Schedule, LoweringError> {
    let plans = lower_observed(&model.graph, &*model.weights, options, observe)?;
    schedule::schedule(&model.graph, &*model.weights, &plans, options)
}

/// For `PASS in PLAN`: the plan before and after the pass, or its launch list if the pass is `schedule`.
fn show(model: &Model, options: &CompileOptions, what: &str) -> Result<String, LoweringError> {
    let (pass, plan) = what.split_once(" in ").expect("expected `PASS in PLAN`");
    let mut texts = Vec::new();
    let schedule = compile(model, options, &mut |snapshot| {
        texts.extend((snapshot.plan == plan).then(|| (snapshot.pass, snapshot.describe(&*model.weights))));
    })?;
    if pass == "schedule" {
        return Ok(schedule.lists().iter().find(|list| list.0 == plan).expect("no such launch list").1.to_string());
    }
    let at = texts.iter().position(|text| text.0 == pass).expect("no such pass ran on that plan");
    Ok(match texts[..at].last() {
        None => texts[at].1.clone(),
        Some((_, before)) if *before == texts[at].1 => format!("-- unchanged\n{before}"),
        Some((_, before)) => format!("-- before\n{before}-- after\n{}", texts[at].1),
    })
}

/// Makes the named mistake in what the compiler has made, and gives the verdict of the verifier.
fn corrupt(model: &Model, options: &CompileOptions, mistake: &str) -> Result<(), LoweringError> {
    let (mistake, name) = mistake.split_once(" in ").expect("expected `MISTAKE in PLAN`");
    if (mistake, name) == ("drop_commit", "verify") {
        let mut schedule = compile(model, options, &mut |_| {}).unwrap();
        schedule.speculation.as_mut().unwrap().0.commit.clear();
        return schedule::verify(&schedule);
    }
    let (mut partition, mut plan) = (None, None);
    let mut schedule = compile(model, options, &mut |snapshot| match snapshot.ir {
        Ir::Partition(own) if snapshot.plan == name => partition = Some(own.clone()),
        Ir::Plan(own) if snapshot.plan == name => plan = Some(own.clone()),
        _ => {}
    })
    .unwrap();
    let (mut partition, mut plan) = (partition.unwrap(), plan.unwrap());
    let list = if name == "prefill" { &mut schedule.prefill } else { &mut schedule.single };
    let is_known = corrupt_partition(&mut partition, mistake)
        || corrupt_plan(&mut plan, mistake)
        || corrupt_launches(&mut list.launches, mistake);
    assert!(is_known, "unknown mistake {mistake}");
    partition.verify(&model.graph).and(plan.verify(&model.graph)).and(schedule::verify(&schedule))
}

fn corrupt_partition(partition: &mut Partition, mistake: &str) -> bool {
    let (root, waves) = (partition.bounds.root.0, &mut partition.waves);
    match mistake {
        "drop_matmuls" => waves[0].launches.clear(),
        "hoist_matmuls" => waves[0].launches = waves[1].launches.clone(),
        "split_in_two" => waves[0].launches.iter_mut().flatten().for_each(|matmul| matmul.splits = 2),
        "add_prologue" => waves[0].launches.iter_mut().flatten().for_each(|matmul| matmul.has_prologue = true),
        "stretch_epilogue" => waves[0].launches[0][0].epilogue.as_mut().unwrap().value = root,
        _ => return false,
    }
    true
}

fn corrupt_plan(plan: &mut Plan, mistake: &str) -> bool {
    let mut drop_fusions = |to: fn(Target) -> bool| {
        let keeps = |fusion: &sinter_lowering::Fusion| fusion.stores.iter().all(|store| !to(store.target));
        plan.launches.iter_mut().for_each(|launch| launch.fusions.retain(keeps));
    };
    match mistake {
        "drop_ring_commit" => drop_fusions(|target| matches!(target, Target::Ring(_))),
        "drop_kv_store" => drop_fusions(|target| matches!(target, Target::KvCache(_))),
        "reverse_launches" => plan.launches.reverse(),
        "repeat_launch" => plan.launches.insert(0, plan.launches[0].clone()),
        "interleave_all" => plan.buffers.iter_mut().for_each(|buffer| buffer.interleaved = true),
        "empty_cuts" => plan.cuts.iter_mut().for_each(|cut| cut.live.clear()),
        _ => return false,
    }
    true
}

fn corrupt_launches(launches: &mut [schedule::Launch], mistake: &str) -> bool {
    for launch in launches {
        match (mistake, &mut launch.kernel) {
            ("widen_grid", _) => launch.grid.x += 1,
            ("overlap_buffers", _) => launch.bindings.buffers.values_mut().for_each(|own| own.place = Arg::Arena(0)),
            ("release_at_start", _) => launch.release = Release::AtStart,
            ("overlap_tasks", _) if !launch.waits_for.is_empty() => launch.join = schedule::Join::Pdl,
            ("swell_tasks", _) => launch.shared_bytes += 4096,
            ("ignore_copies", Kernel::Gemv(gemv)) => gemv.awaits_copies = false,
            ("halve_batches", Kernel::GroupPicks(group)) => group.tokens /= 2,
            ("ignore_copies" | "halve_batches" | "overlap_tasks", _) => {}
            _ => return false,
        }
    }
    true
}

#[test]
fn each_file_prints_what_it_expects() {
    let (rewrites, mut stale) = (std::env::var_os("SINTER_BLESS").is_some(), String::new());
    for test in file_tests() {
        let output = test.output();
        assert!(!output.is_empty(), "{:?} shows nothing", test.path);
        if output != test.expected && rewrites {
            fs::write(&test.path, format!("{}{EXPECTED}{output}", test.source)).unwrap();
        } else if output != test.expected {
            stale += &format!("{} now prints:\n{output}\n", test.path.display());
        }
    }
    assert!(stale.is_empty(), "{stale}If that is intended, run again with SINTER_BLESS=1");
}

#[test]
fn kernels_match_the_interpreter_before_and_after_each_pass() {
    let mut checked = Vec::new();
    for test in file_tests() {
        for (_, pass) in test.directives().filter(|(key, _)| *key == "run without") {
            let (model, target) = (test.model(), test.directives().find(|(key, _)| *key == "target"));
            let sm = target.map_or(86, |(_, name)| name.trim_start_matches("sm_").parse().unwrap());
            [&[pass][..], &[]]
                .iter()
                .for_each(|disabled| assert_checks(Box::new(Emulator::new().posing_as(sm)), &model, disabled, 3));
            checked.push(pass.to_owned());
        }
    }
    // `kernels.rs` compares plain launches with dependent ones, and `check.rs` runs each variant of the tiles.
    checked.extend([sinter_lowering::DEPENDENT_LAUNCH, sinter_lowering::TUNED_TILES].map(String::from));
    assert!(sinter_lowering::optional_passes().iter().all(|pass| checked.iter().any(|own| own == pass)), "{checked:?}");
}
