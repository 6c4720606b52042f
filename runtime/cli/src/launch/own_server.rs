//! A server that lives as long as its agent. Its log goes to the terminal until it is ready, and then to a file, since
//! the agent draws on the whole screen.

use std::ffi::OsString;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::thread::JoinHandle;

use crate::{Result, state, terminal};

const READY: &str = "API server is ready at http://";

/// Has the system send SIGTERM to the child when this process ends, however that happens.
pub fn end_with_parent(command: &mut Command) -> &mut Command {
    let ask = || {
        // SAFETY: the call sets a property of the calling process, and takes no pointer.
        unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGTERM) };
        Ok(())
    };
    // SAFETY: a system call that allocates nothing may be made between fork and exec.
    unsafe { command.pre_exec(ask) }
}

pub struct OwnServer {
    pub port: u16,
    process: Child,
    log: PathBuf,
    logging: JoinHandle<std::io::Result<u64>>,
}

impl OwnServer {
    /// Returns once the server is ready. `words` follow the program's name.
    pub fn start(words: &[OsString], key: Option<&str>) -> Result<OwnServer> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(words).envs(key.map(|key| ("SINTER_API_KEY", key))).stdin(Stdio::null()).stderr(Stdio::piped());
        // In a group of its own, the server does not get the Ctrl-C that is meant for the agent.
        let spawned = end_with_parent(command.process_group(0)).spawn();
        let mut process = spawned.map_err(|error| format!("cannot start the server: {error}"))?;
        let mut lines = BufReader::new(process.stderr.take().ok_or("the server has no log")?);
        let port =
            (&mut lines).lines().map_while(|line| line.ok()).inspect(|line| terminal::note(line)).find_map(|line| {
                let address = line.split_once(READY)?.1.split(' ').next()?;
                address.rsplit_once(':')?.1.parse::<u16>().ok()
            });
        let Some(port) = port else { return Err(format!("the server did not start ({})", process.wait()?).into()) };
        let log = state::file(&format!("server-{port}.log"))?;
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&log);
        let mut file = file.map_err(|error| format!("cannot write {}: {error}", log.display()))?;
        terminal::note(format!("The server stops with the agent. Its log goes on in {}", log.display()));
        let logging = std::thread::spawn(move || std::io::copy(&mut lines, &mut file));
        Ok(OwnServer { port, process, log, logging })
    }

    /// Waits for the server, so that its memory is free and its cache is written when the command returns.
    pub fn stop(mut self) -> Result<()> {
        if self.process.try_wait()?.is_none() {
            // SAFETY: the id is that of a child that has not been waited for.
            unsafe { libc::kill(self.process.id() as libc::pid_t, libc::SIGTERM) };
        }
        let status = self.process.wait()?;
        // The last lines of the log say why a server failed.
        _ = self.logging.join();
        if !status.success() {
            tracing::warn!("the server failed ({status}); see {}", self.log.display());
        }
        Ok(())
    }
}
