//! `Mover` on a stream for each direction of the link, so that one move's write-back overlaps the fetch before it.

use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult};

use super::driver::{Context, Owned, check, new_event, new_stream};
use crate::error::Result;
use crate::{MAX_MOVES, Mover, Transfer};

const DOING: &str = "moving an expert";

struct Events {
    written_back: Owned<sys::CUevent>,
    began: Owned<sys::CUevent>,
    ended: Owned<sys::CUevent>,
}

pub struct CudaMover {
    /// A ring, indexed by the counts below.
    events: Vec<Events>,
    started: usize,
    finished: usize,
    to_host: Owned<sys::CUstream>,
    to_device: Owned<sys::CUstream>,
    context: Arc<Context>,
}

impl CudaMover {
    pub fn new(context: &Arc<Context>) -> Result<CudaMover> {
        // SAFETY: the calls create and destroy an event.
        let timed = || unsafe { Owned::create(context, DOING, |to| sys::cuEventCreate(to, 0), sys::cuEventDestroy_v2) };
        let events = |_| Ok(Events { written_back: new_event(context)?, began: timed()?, ended: timed()? });
        Ok(CudaMover {
            events: (0..MAX_MOVES).map(events).collect::<Result<_>>()?,
            started: 0,
            finished: 0,
            to_host: new_stream(context)?,
            to_device: new_stream(context)?,
            context: context.clone(),
        })
    }
}

fn copy(Transfer { to, from }: Transfer, stream: sys::CUstream) -> Result<()> {
    // SAFETY: the stream is live, and the driver checks the ranges.
    check(unsafe { sys::cuMemcpyAsync(to.holding(from.len())?, from.address(), from.len(), stream) }, DOING)
}

impl Mover for CudaMover {
    fn start(&mut self, write_back: Option<Transfer>, fetch: Transfer) -> Result<()> {
        self.context.enter()?;
        let Events { written_back, began, ended } = &self.events[self.started % MAX_MOVES];
        let (to_host, to_device) = (self.to_host.handle, self.to_device.handle);
        // SAFETY: the streams and events are live.
        unsafe {
            if let Some(write_back) = write_back {
                copy(write_back, to_host)?;
                check(sys::cuEventRecord(written_back.handle, to_host), DOING)?;
                check(sys::cuStreamWaitEvent(to_device, written_back.handle, 0), DOING)?;
            }
            check(sys::cuEventRecord(began.handle, to_device), DOING)?;
            copy(fetch, to_device)?;
            check(sys::cuEventRecord(ended.handle, to_device), DOING)?;
        }
        self.started += 1;
        Ok(())
    }

    fn finished(&mut self) -> Result<Option<f64>> {
        self.context.enter()?;
        let (Events { began, ended, .. }, mut elapsed_ms) = (&self.events[self.finished % MAX_MOVES], 0.0);
        // SAFETY: the events are live, and the pointer is valid.
        match unsafe { sys::cuEventElapsedTime(&mut elapsed_ms, began.handle, ended.handle) } {
            CUresult::CUDA_ERROR_NOT_READY => return Ok(None),
            status => check(status, DOING)?,
        }
        self.finished += 1;
        Ok(Some(f64::from(elapsed_ms) / 1e3))
    }
}

impl Drop for CudaMover {
    fn drop(&mut self) {
        if self.context.enter().is_ok() {
            // SAFETY: the stream is live. Each write-back ends before a fetch on it.
            unsafe { sys::cuStreamSynchronize(self.to_device.handle) };
        }
    }
}
