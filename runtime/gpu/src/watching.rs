//! Runs a launch list so as to see each launch: what it wrote, or how long it took.

use sinter_codegen::Launch;
use sinter_device::Command;
use sinter_engine::{Captured, EngineError, LaunchTime};
use sinter_lowering::Storage;

use crate::loaded::{Call, Loaded};
use crate::prefill::attend_to_experts;
use crate::regions::read_region;

/// Runs on the inputs that the host last wrote.
pub fn trace(loaded: &mut Loaded, call: &Call, sink: &mut dyn FnMut(Captured)) -> Result<(), EngineError> {
    loaded.device.run(&loaded.upload(call.mode, 0..call.layout.bytes))?;
    for at in 0..loaded.launch_list(call.mode).launches.len() {
        attend_to_experts(loaded, call, at)?;
        let (device, launch) = (&*loaded.device, &loaded.launch_list(call.mode).launches[at]);
        let commands = loaded.commands_of(call, &loaded.launch_list(call.mode).launches, at, at > 0, &|_| None);
        let name = format!("{}, kernel {}", launch.name, loaded.program.code_name(launch));
        let outcome = commands.iter().try_for_each(|command| device.run(command)).and_then(|()| device.synchronize());
        outcome.map_err(|error| EngineError(format!("{name}: {error}")))?;
        for (value, region) in &launch.writes {
            let data = read_region(device, loaded.memory.rows(call.mode, region, 0, call.rows), region, call.rows)?;
            sink(Captured { launch: name.clone(), value: *value, is_narrow: region.storage == Storage::Bf16, data });
        }
    }
    Ok(())
}

/// A profile is one graph, in which a prefill reads absent experts where they lie.
pub fn check_profilable(loaded: &Loaded) -> Result<(), EngineError> {
    match loaded.memory.cache.as_ref().is_some_and(|cache| !cache.are_all_pinned) {
        true => Err(EngineError("a profile needs pinned experts".into())),
        false => Ok(()),
    }
}

/// Runs on the inputs that the host last wrote. Bytes are counted for a row at `position`.
pub fn time(loaded: &Loaded, call: &Call, position: usize) -> Result<Vec<LaunchTime>, EngineError> {
    let commands = loaded.commands(call, &loaded.launch_list(call.mode).launches, &|_| None);
    time_launches(loaded, vec![loaded.upload(call.mode, 0..call.layout.bytes)], commands, position)
}

/// Runs `commands` without timing them, and then `timed`.
pub fn time_launches(
    loaded: &Loaded,
    mut commands: Vec<Command>,
    timed: Vec<(Command, &Launch)>,
    position: usize,
) -> Result<Vec<LaunchTime>, EngineError> {
    let untimed = commands.len();
    commands.extend(timed.iter().map(|(command, _)| command.clone()));
    let time = |((_, launch), &seconds): (&(_, &Launch), _)| LaunchTime {
        kernel: loaded.program.code_name(launch).into(),
        launch: launch.name.clone(),
        shape: launch.shape.clone(),
        seconds,
        bytes: launch.traffic.bytes(position),
    };
    Ok(timed.iter().zip(&loaded.device.time(&commands)?[untimed..]).map(time).collect())
}
