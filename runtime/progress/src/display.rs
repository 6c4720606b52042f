//! The thread that draws the latest task, or logs it. Work itself only counts, so showing it slows nothing.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use crate::task::Task;

const TICK: Duration = Duration::from_millis(200);
const BAR_AFTER: Duration = Duration::from_millis(400);
const FIRST_LINE_AFTER: Duration = Duration::from_secs(2);
const BETWEEN_LINES: Duration = Duration::from_secs(10);

struct Board {
    /// With the time at which each was last logged.
    tasks: Vec<(Arc<Task>, Option<Instant>)>,
    bar: Option<ProgressBar>,
}

static BOARD: Mutex<Board> = Mutex::new(Board { tasks: Vec::new(), bar: None });
static TASK_ADDED: Condvar = Condvar::new();

fn board() -> MutexGuard<'static, Board> {
    BOARD.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn add(task: &Arc<Task>) {
    board().tasks.push((task.clone(), None));
    TASK_ADDED.notify_one();
}

pub(crate) fn remove(task: &Arc<Task>) {
    let mut board = board();
    board.tasks.retain(|(other, _)| !Arc::ptr_eq(other, task));
    board.erase();
}

/// Erases any bar for as long as it takes to write to the terminal.
pub fn above<T>(write: impl FnOnce() -> T) -> T {
    let mut board = board();
    board.erase();
    write()
}

/// Shows progress from now on. Without a thread to spare, the work goes on unseen.
pub fn show() {
    let has_terminal = !ProgressDrawTarget::stderr().is_hidden();
    let watch = move || {
        loop {
            std::thread::sleep(TICK);
            let waited = TASK_ADDED.wait_while(board(), |board| board.tasks.is_empty());
            let mut board = waited.unwrap_or_else(PoisonError::into_inner);
            if has_terminal {
                board.draw();
            } else if let Some(line) = board.line_if_due() {
                // The log writes through `above`.
                drop(board);
                tracing::info!("{line}");
            }
        }
    };
    let _ = std::thread::Builder::new().name("progress".into()).spawn(watch);
}

impl Board {
    fn erase(&mut self) {
        self.bar.take().inspect(|bar| bar.finish_and_clear());
    }

    fn draw(&mut self) {
        let Some((task, _)) = self.tasks.iter().rfind(|(task, _)| task.started.elapsed() >= BAR_AFTER) else { return };
        let template = if task.total == 0 { "{wide_msg}" } else { "[{bar:16}] {wide_msg}" };
        let style = ProgressStyle::with_template(template).expect("the templates are valid").progress_chars("=> ");
        let bar = self.bar.get_or_insert_with(ProgressBar::no_length);
        bar.set_style(style);
        bar.update(|state| {
            state.set_len(task.total);
            state.set_pos(task.done.load(Relaxed));
        });
        bar.set_message(task.describe(task.started.elapsed()));
    }

    fn line_if_due(&mut self) -> Option<String> {
        let (task, logged) = self.tasks.last_mut()?;
        let elapsed = task.started.elapsed();
        let is_due = logged.map_or(elapsed >= FIRST_LINE_AFTER, |logged| logged.elapsed() >= BETWEEN_LINES);
        is_due.then(|| {
            *logged = Some(Instant::now());
            task.describe(elapsed)
        })
    }
}
