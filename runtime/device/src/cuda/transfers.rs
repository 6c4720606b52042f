//! A second stream, on which the copy engine works while kernels run on the first.

use std::sync::Arc;

use cudarc::driver::sys;

use super::driver::{Context, Owned, check, new_stream};
use crate::device::Result;
use crate::{DeviceError, TRANSFER_LANES, Transfer};

const DOING: &str = "copying beside the kernels";

pub struct Transfers {
    may_start: Owned<sys::CUevent>,
    /// By lane.
    ended: Vec<Owned<sys::CUevent>>,
    stream: Owned<sys::CUstream>,
}

impl Transfers {
    pub fn new(context: &Arc<Context>) -> Result<Transfers> {
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the calls create and destroy an event.
        let event = || unsafe {
            Owned::create(
                context,
                "creating an event",
                |event| sys::cuEventCreate(event, flags),
                sys::cuEventDestroy_v2,
            )
        };
        let ended = (0..TRANSFER_LANES).map(|_| event()).collect::<Result<_>>()?;
        Ok(Transfers { may_start: event()?, ended, stream: new_stream(context)? })
    }

    fn ended(&self, lane: usize) -> Result<sys::CUevent> {
        self.ended.get(lane).map(|event| event.handle).ok_or_else(|| DeviceError(format!("there is no lane {lane}")))
    }

    pub fn start(&self, after: &Owned<sys::CUstream>, lane: usize, transfers: &[Transfer]) -> Result<()> {
        let (stream, ended) = (self.stream.handle, self.ended(lane)?);
        // SAFETY: the streams and events are live, and the driver checks the ranges.
        unsafe {
            check(sys::cuEventRecord(self.may_start.handle, after.handle), DOING)?;
            check(sys::cuStreamWaitEvent(stream, self.may_start.handle, 0), DOING)?;
            let copy =
                |&Transfer { to, from, bytes }| check(sys::cuMemcpyAsync(to, from, bytes as usize, stream), DOING);
            transfers.iter().try_for_each(copy).and(check(sys::cuEventRecord(ended, stream), DOING))
        }
    }

    pub fn hold_back(&self, waiting: &Owned<sys::CUstream>, lane: usize) -> Result<()> {
        // SAFETY: the stream and the event are live.
        check(unsafe { sys::cuStreamWaitEvent(waiting.handle, self.ended(lane)?, 0) }, DOING)
    }
}
