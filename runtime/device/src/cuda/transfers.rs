//! A second stream, on which the copy engine works while kernels run on the first.

use std::ffi::c_void;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::sys;

use super::driver::{Context, Owned, check, new_event, new_stream};
use crate::error::Result;
use crate::{DeviceError, TRANSFER_LANES, Transfer};

const DOING: &str = "copying beside the kernels";

/// `CUmemcpyAttributes` of CUDA 13.0.
#[repr(C)]
struct BatchAttributes {
    source_order: u32,
    location_hints: [u32; 4],
    flags: u32,
}

const READ_IN_STREAM_ORDER: u32 = 1;
const BESIDE_KERNELS: u32 = 1;

/// `cuMemcpyBatchAsync_v2`: targets, sources, sizes, their count, attributes, where each starts to apply, their count.
type CopyBatch = unsafe extern "C" fn(
    *const u64,
    *const u64,
    *const usize,
    usize,
    *const BatchAttributes,
    *const usize,
    usize,
    sys::CUstream,
) -> sys::CUresult;

/// Keeps the stream busy for a time, counted from before its copies.
struct Hold {
    began: Instant,
    time: Duration,
}

unsafe extern "C" fn begin_hold(hold: *mut c_void) {
    // SAFETY: `Transfers::start` passes a `Hold` that only the stream's functions use, one after the other.
    unsafe { (*hold.cast::<Hold>()).began = Instant::now() };
}

unsafe extern "C" fn end_hold(hold: *mut c_void) {
    // SAFETY: as above, and this is the last of them.
    let hold = unsafe { Box::from_raw(hold.cast::<Hold>()) };
    // A sleep would overshoot by more than a small transfer takes.
    while hold.began.elapsed() < hold.time {
        std::thread::yield_now();
    }
}

pub struct Transfers {
    /// As `Device::limit_transfers`.
    pub limit: Option<f64>,
    /// PCIe idles for some microseconds between separate copies. Drivers before 580 lack this call.
    copy_batch: Option<CopyBatch>,
    may_start: Owned<sys::CUevent>,
    /// For each lane, the event that follows its last transfer.
    ended: Vec<Owned<sys::CUevent>>,
    stream: Owned<sys::CUstream>,
}

impl Transfers {
    pub fn new(context: &Arc<Context>) -> Result<Transfers> {
        let ended = (0..TRANSFER_LANES).map(|_| new_event(context)).collect::<Result<_>>()?;
        // SAFETY: the driver stays loaded, and `CopyBatch` is the symbol's type.
        let copy_batch = unsafe { sys::culib().get(b"cuMemcpyBatchAsync_v2\0") }.ok().map(|symbol| *symbol);
        Ok(Transfers { limit: None, copy_batch, may_start: new_event(context)?, ended, stream: new_stream(context)? })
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
            let bytes: usize = transfers.iter().map(|transfer| transfer.from.len()).sum();
            let Some(limit) = self.limit.filter(|_| bytes > 0) else {
                return self.copy(transfers).and(check(sys::cuEventRecord(ended, stream), DOING));
            };
            let hold = Hold { began: Instant::now(), time: Duration::from_secs_f64(bytes as f64 / limit) };
            let hold = Box::into_raw(Box::new(hold)).cast();
            let call = |function| check(sys::cuLaunchHostFunc(stream, Some(function), hold), DOING);
            call(begin_hold)
                .and(self.copy(transfers))
                .and(call(end_hold))
                .and(check(sys::cuEventRecord(ended, stream), DOING))
        }
    }

    fn copy(&self, transfers: &[Transfer]) -> Result<()> {
        let raw = |&Transfer { to, from }| Ok((to.holding(from.len())?, from.address(), from.len()));
        let (stream, transfers) = (self.stream.handle, transfers.iter().map(raw).collect::<Result<Vec<_>>>()?);
        let Some(copy_batch) = self.copy_batch.filter(|_| transfers.len() > 1) else {
            // SAFETY: the stream is live, and the driver checks the ranges.
            let copy = |&(to, from, bytes)| unsafe { sys::cuMemcpyAsync(to, from, bytes, stream) };
            return transfers.iter().try_for_each(|transfer| check(copy(transfer), DOING));
        };
        let (to, from, bytes): (Vec<_>, Vec<_>, Vec<_>) = transfers.into_iter().collect();
        let attributes =
            BatchAttributes { source_order: READ_IN_STREAM_ORDER, location_hints: [0; 4], flags: BESIDE_KERNELS };
        // SAFETY: as above. The three arrays are equally long, and the driver reads them during the call.
        check(
            unsafe { copy_batch(to.as_ptr(), from.as_ptr(), bytes.as_ptr(), to.len(), &attributes, &0, 1, stream) },
            DOING,
        )
    }

    pub fn hold_back(&self, waiting: &Owned<sys::CUstream>, lane: usize) -> Result<()> {
        // SAFETY: the stream and the event are live.
        check(unsafe { sys::cuStreamWaitEvent(waiting.handle, self.ended(lane)?, 0) }, DOING)
    }
}
