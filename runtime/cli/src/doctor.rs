//! `sinter doctor`.

use std::path::PathBuf;

use sinter_tools::Finding;

use crate::{Result, terminal};

#[derive(clap::Args)]
pub struct Flags {
    /// A folder on the disk that holds your checkpoints; a scratch file of 256 MiB is written there and removed
    #[arg(long, value_name = "DIR", default_value = ".")]
    folder: PathBuf,
}

/// Returns false if there is a problem.
pub fn run(flags: Flags) -> Result<bool> {
    let (mut is_healthy, mut written) = (true, Ok(()));
    sinter_tools::examine(
        &flags.folder,
        |device| sinter_backend::check_kernels(device, &Default::default()),
        &mut |Finding { subject, found, remedy }| {
            is_healthy &= remedy.is_none();
            let line = match remedy {
                None => format!("ok       {subject:<9}{found}"),
                Some(remedy) => format!("problem  {subject:<9}{found}\n{:18}{remedy}.", ""),
            };
            if written.is_ok() {
                written = terminal::result(line);
            }
        },
    );
    Ok(written.map(|()| is_healthy)?)
}
