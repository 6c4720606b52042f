//! The GPU, through the driver's own calls: cudarc's safe layer lacks dependent launch and host registration.

mod driver;
mod pinning;
mod transfers;

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUfunction_attribute as Setting};

use self::driver::{Context, Owned, check, exclude_captures, mark_out_of_memory, new_event, new_stream};
use self::pinning::{Pinned, Pinner};
use self::transfers::Transfers;
use crate::error::Result;
use crate::nvrtc::{Nvrtc, Target, Wanted};
use crate::tasks::join_tasks;
use crate::{
    Argument, Buffer, Command, Device, DeviceError, DeviceInfo, GraphId, Headers, HostMemory, KernelId, KernelSource,
    Launch, TRANSFER_LANES, Transfer,
};

/// sm_80 is the first architecture with bf16 tensor cores and asynchronous copies.
const OLDEST_SM: u32 = 80;
const DEPENDENT_LAUNCH_SM: u32 = 90;
/// The graphs of older drivers cannot hold dependent launches, so there each launch waits for the one before it.
const DEPENDENT_LAUNCH_CUDA: (u32, u32) = (12, 3);
/// The share of L1 that decode kernels give to shared memory. Loads in flight take room in the rest, and with the
/// smallest L1 an H100 streams 4-bit weights 6% more slowly.
const GRAPH_SHARED_PERCENT: i32 = 50;
/// That share has room for only one block that is larger than this. A launch with more than a few rows along y needs
/// several blocks on each multiprocessor, so it keeps all the shared memory.
const GRAPH_BLOCK_BYTES: u32 = 64 * 1024;
const FEW_ROWS: u32 = 8;

/// One GPU. Several may be open at once, and any thread may call any of them.
pub struct Cuda {
    context: Arc<Context>,
    card_sm: u32,
    target_sm: u32,
    shared_bytes: u32,
    pinner: Mutex<Pinner>,
    state: Mutex<State>,
}

/// All of this is behind one lock, so that no other thread's command falls into a capture.
struct State {
    graphs: Vec<Owned<sys::CUgraphExec>>,
    kernels: Vec<Kernel>,
    allocations: HashMap<u64, Owned<u64>>,
    stream: Owned<sys::CUstream>,
    mark: Owned<sys::CUevent>,
    transfers: Transfers,
}

struct Kernel {
    name: String,
    function: Owned<sys::CUfunction>,
    _module: Owned<sys::CUmodule>,
}

impl Cuda {
    /// Opens the first GPU.
    pub fn open() -> Result<Cuda> {
        Cuda::open_at(0)
    }

    /// The index of the one GPU whose UUID starts like this.
    pub fn index_of(uuid: &str) -> Result<usize> {
        let all = driver::uuids()?;
        match Vec::from_iter((0..all.len()).filter(|&index| all[index].starts_with(uuid)))[..] {
            [index] => Ok(index),
            _ => Err(DeviceError(format!("it does not name one of the GPUs, which are {}", all.join(", ")))),
        }
    }

    /// `index` counts those that `CUDA_VISIBLE_DEVICES` leaves visible. Fails, saying why, if there is no driver or the
    /// GPU cannot run the kernels. NVRTC is looked for later.
    pub fn open_at(index: usize) -> Result<Cuda> {
        let context = Arc::new(Context::open(index)?);
        let sm = 10 * context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        if sm < OLDEST_SM {
            return Err(DeviceError(format!(
                "{} is sm_{sm}, and the kernels need sm_{OLDEST_SM} or later",
                context.name()?
            )));
        }
        let (stream, mark, transfers) = (new_stream(&context)?, new_event(&context)?, Transfers::new(&context)?);
        Ok(Cuda {
            card_sm: sm,
            target_sm: sm,
            shared_bytes: context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            pinner: Mutex::new(Pinner::new(&context)?),
            context,
            state: Mutex::new(State {
                graphs: Vec::new(),
                kernels: Vec::new(),
                allocations: HashMap::new(),
                stream,
                mark,
                transfers,
            }),
        })
    }

    /// Runs the kernels of an older card on this one, from their PTX.
    pub fn posing_as(mut self, sm: u32) -> Result<Cuda> {
        if !(OLDEST_SM..=self.card_sm).contains(&sm) {
            return Err(DeviceError(format!("an sm_{} card cannot run kernels for sm_{sm}", self.card_sm)));
        }
        self.target_sm = sm;
        Ok(self)
    }

    /// Locks the state and makes the context current, since callers move between threads.
    fn state(&self) -> Result<MutexGuard<'_, State>> {
        self.context.enter()?;
        Ok(self.state.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn has_dependent_launch(&self) -> bool {
        self.target_sm >= DEPENDENT_LAUNCH_SM && self.context.cuda_version >= DEPENDENT_LAUNCH_CUDA
    }

    fn target(&self) -> Target {
        if self.target_sm == self.card_sm { Target::Cubin(self.card_sm) } else { Target::Ptx(self.target_sm) }
    }

    fn nvrtc(&self) -> Result<Nvrtc> {
        Nvrtc::suiting(Wanted { target: self.target(), driver: Some(self.context.cuda_version) })
    }

    fn load(&self, name: &str, image: &[u8]) -> Result<Kernel> {
        let doing = format!("loading the kernel {name}");
        let symbol = CString::new(name).map_err(|error| DeviceError(error.to_string()))?;
        // SAFETY: the image is NVRTC's output, and the function lives as long as its module.
        unsafe {
            let load = |module| sys::cuModuleLoadData(module, image.as_ptr().cast());
            let module = Owned::create(&self.context, &doing, load, sys::cuModuleUnload)?;
            let find = |function| sys::cuModuleGetFunction(function, module.handle, symbol.as_ptr());
            let function = Owned::create(&self.context, &doing, find, |_| sys::CUresult::CUDA_SUCCESS)?;
            let mut static_bytes = 0;
            check(
                sys::cuFuncGetAttribute(
                    &mut static_bytes,
                    Setting::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
                    function.handle,
                ),
                &doing,
            )?;
            let set = |setting, value| check(sys::cuFuncSetAttribute(function.handle, setting, value), &doing);
            set(Setting::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, self.shared_bytes as i32 - static_bytes)?;
            // Kernels can share a multiprocessor only if they split its L1 and shared memory alike.
            set(Setting::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)?;
            Ok(Kernel { name: name.into(), function, _module: module })
        }
    }

    /// `may_overlap` says whether what precedes the command in the stream can be a launch.
    fn enqueue(&self, state: &State, command: &Command, may_overlap: bool, ended_ns: u64) -> Result<()> {
        let stream = state.stream.handle;
        match *command {
            Command::Launch(ref launch) => self.enqueue_launch(state, launch, may_overlap, ended_ns),
            Command::Copy { from: all, .. } | Command::Zero(all) if all.is_empty() => Ok(()),
            Command::Copy { to, from } => {
                let to = to.holding(from.len())?;
                // SAFETY: the addresses are the device's, and the driver checks their ranges.
                check(unsafe { sys::cuMemcpyAsync(to, from.address(), from.len(), stream) }, "copying")
            }
            Command::Zero(to) => {
                // SAFETY: as above.
                check(unsafe { sys::cuMemsetD8Async(to.address(), 0, to.len(), stream) }, "zeroing")
            }
        }
    }

    /// `notes` has a word for each command, in which a launch notes the time of its end.
    fn enqueue_all(&self, state: &State, commands: &[Command], notes: Option<u64>) -> Result<()> {
        for (at, command) in join_tasks(commands) {
            let follows_launch = matches!(commands[..at].last(), Some(Command::Launch(_)));
            let ended_ns = notes.map_or(0, |notes| notes + 8 * at as u64);
            self.enqueue(state, &command, follows_launch, ended_ns)?;
        }
        Ok(())
    }

    /// `ended_ns` is 0, or where the kernel notes the time of its end.
    fn enqueue_launch(&self, state: &State, launch: &Launch, may_overlap: bool, ended_ns: u64) -> Result<()> {
        let kernel = state.kernel(launch.kernel)?;
        // SAFETY: all zeros are a valid attribute.
        let mut attribute: sys::CUlaunchAttribute = unsafe { std::mem::zeroed() };
        if launch.persistent.is_some() {
            attribute.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
            attribute.value.cooperative = 1;
        } else {
            attribute.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            attribute.value.programmaticStreamSerializationAllowed = 1;
        }
        let overlaps = launch.dependent && may_overlap && self.has_dependent_launch();
        let config = sys::CUlaunchConfig {
            gridDimX: launch.grid[0],
            gridDimY: launch.grid[1],
            gridDimZ: 1,
            blockDimX: launch.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes,
            hStream: state.stream.handle,
            attrs: &raw mut attribute,
            numAttrs: (overlaps || launch.persistent.is_some()).into(),
        };
        // An empty struct still has a byte for the driver to read.
        let fields = if launch.args.is_empty() { &[Argument::number(0)][..] } else { &launch.args };
        let mut parameters = [fields.as_ptr().cast(), &raw const ended_ns].map(|field| field as *mut c_void);
        // SAFETY: the kernel's one parameter is a struct of these fields, which the driver copies during the call.
        let status =
            unsafe { sys::cuLaunchKernelEx(&config, kernel.function.handle, parameters.as_mut_ptr(), null_mut()) };
        check(status, format_args!("launching {}", kernel.name))
    }

    /// Captures what `enqueue` puts on the stream.
    fn record(&self, state: &State, enqueue: impl FnOnce() -> Result<()>) -> Result<Owned<sys::CUgraphExec>> {
        let (stream, doing) = (state.stream.handle, "capturing a graph");
        // SAFETY: the stream is live, and the capture is ended whether or not its commands were accepted.
        unsafe {
            let exclusive = exclude_captures();
            check(
                sys::cuStreamBeginCapture_v2(stream, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL),
                doing,
            )?;
            let (enqueued, mut captured) = (enqueue(), null_mut());
            let status = sys::cuStreamEndCapture(stream, &mut captured);
            drop(exclusive);
            let adopt = |graph: *mut sys::CUgraph| {
                graph.write(captured);
                status
            };
            let graph = Owned::create(&self.context, doing, adopt, sys::cuGraphDestroy);
            let graph = enqueued.and(graph)?;
            let instantiate = |instance| sys::cuGraphInstantiateWithFlags(instance, graph.handle, 0);
            let instance = Owned::create(&self.context, doing, instantiate, sys::cuGraphExecDestroy)?;
            check(sys::cuGraphUpload(instance.handle, stream), doing)?;
            Ok(instance)
        }
    }
}

impl State {
    /// Gives the kernels of a graph more L1 and less shared memory, since decode kernels load straight into registers.
    fn favour_cache(&self, commands: &[Command]) -> Result<()> {
        let setting = Setting::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
        commands.iter().try_for_each(|command| {
            let Command::Launch(launch) = command else { return Ok(()) };
            if launch.grid[1] > FEW_ROWS && launch.shared_bytes > GRAPH_BLOCK_BYTES {
                return Ok(());
            }
            let function = self.kernel(launch.kernel)?.function.handle;
            // SAFETY: the function is live.
            check(unsafe { sys::cuFuncSetAttribute(function, setting, GRAPH_SHARED_PERCENT) }, "making room for L1")
        })
    }

    fn kernel(&self, id: KernelId) -> Result<&Kernel> {
        self.kernels.get(id.0).ok_or_else(|| DeviceError("the kernel is another device's".into()))
    }

    fn wait(&self) -> Result<()> {
        // SAFETY: the stream is live.
        check(unsafe { sys::cuStreamSynchronize(self.stream.handle) }, "running kernels")
    }

    fn replay(&self, graph: &Owned<sys::CUgraphExec>) -> Result<()> {
        // SAFETY: the graph and the stream are live.
        check(unsafe { sys::cuGraphLaunch(graph.handle, self.stream.handle) }, "replaying a graph")
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        _ = (0..TRANSFER_LANES).try_for_each(|lane| self.await_transfers(lane));
        _ = self.synchronize();
    }
}

impl Device for Cuda {
    fn info(&self) -> Result<DeviceInfo> {
        let (mut free, mut total) = (0, 0);
        self.context.enter()?;
        // SAFETY: the pointers are valid.
        check(unsafe { sys::cuMemGetInfo_v2(&mut free, &mut total) }, "measuring free memory")?;
        Ok(DeviceInfo {
            name: self.context.name()?,
            sm: self.target_sm,
            multiprocessors: self.context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: self.shared_bytes,
            free_bytes: free as u64,
            total_bytes: total as u64,
            is_integrated: self.context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
        })
    }

    fn identity(&self) -> Result<String> {
        let (name, (major, minor), nvrtc) = (self.context.name()?, self.context.cuda_version, self.nvrtc()?.version());
        let release = driver::release().map_or(String::new(), |release| format!(" {release}"));
        Ok(format!("{name} (sm_{}), driver{release} for CUDA {major}.{minor}, NVRTC {nvrtc}", self.target_sm))
    }

    fn alloc(&self, bytes: u64) -> Result<Buffer> {
        let mut state = self.state()?;
        // SAFETY: the calls allocate and free device memory.
        let allocation = unsafe {
            let allocate = |address| sys::cuMemAlloc_v2(address, bytes.max(1) as usize);
            Owned::create(&self.context, format_args!("allocating {bytes} bytes"), allocate, sys::cuMemFree_v2)
                .map_err(mark_out_of_memory)?
        };
        let address = allocation.handle;
        state.allocations.insert(address, allocation);
        // SAFETY: this is the allocation.
        Ok(unsafe { Buffer::from_address(address, bytes as usize) })
    }

    fn free(&self, buffer: Buffer) -> Result<()> {
        let (mut state, address) = (self.state()?, buffer.address());
        state.wait()?;
        let allocation = state.allocations.remove(&address);
        allocation.map(drop).ok_or_else(|| DeviceError(format!("cannot free {address:#x}: it was not allocated")))
    }

    fn alloc_host(&self, bytes: u64) -> Result<HostMemory> {
        let mapping = pinning::populated(bytes)?;
        let Pinned { registration, mapping, address } =
            self.pinner.lock().unwrap_or_else(PoisonError::into_inner).pin(mapping)?;
        Ok(HostMemory { _registration: Box::new(registration), mapping, address })
    }

    fn upload(&self, to: Buffer, from: &[u8]) -> Result<()> {
        self.upload_all(&[(to, from)])
    }

    fn upload_all(&self, parts: &[(Buffer, &[u8])]) -> Result<()> {
        let state = self.state()?;
        let started = parts.iter().filter(|(_, from)| !from.is_empty()).try_for_each(|&(to, from)| {
            let to = to.holding(from.len())?;
            // SAFETY: `from` stays borrowed until the wait.
            check(
                unsafe { sys::cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), state.stream.handle) },
                "uploading",
            )
        });
        started.and(state.wait())
    }

    fn download(&self, to: &mut [u8], from: Buffer) -> Result<()> {
        let (state, from) = (self.state()?, from.holding(to.len())?);
        if !to.is_empty() {
            // SAFETY: `to` stays borrowed until the wait.
            let status =
                unsafe { sys::cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from, to.len(), state.stream.handle) };
            check(status, "downloading")?;
        }
        state.wait()
    }

    fn copy(&self, to: Buffer, from: Buffer) -> Result<()> {
        self.enqueue(&*self.state()?, &Command::Copy { to, from }, false, 0)
    }

    fn zero(&self, to: Buffer) -> Result<()> {
        self.enqueue(&*self.state()?, &Command::Zero(to), false, 0)
    }

    fn start_transfers(&self, lane: usize, transfers: &[Transfer]) -> Result<()> {
        let state = self.state()?;
        state.transfers.start(&state.stream, lane, transfers)
    }

    fn await_transfers(&self, lane: usize) -> Result<()> {
        let state = self.state()?;
        state.transfers.hold_back(&state.stream, lane)
    }

    fn limit_transfers(&self, bytes_per_second: f64) -> Result<()> {
        self.state()?.transfers.limit = Some(bytes_per_second);
        Ok(())
    }

    fn compile(&self, headers: &Headers, kernels: &[KernelSource]) -> Result<Vec<KernelId>> {
        let cubins = self.nvrtc()?.compile_for(headers, kernels, self.target())?;
        let mut state = self.state()?;
        let first = state.kernels.len();
        for (kernel, cubin) in kernels.iter().zip(&cubins) {
            state.kernels.push(self.load(&kernel.name, &cubin.image).map_err(mark_out_of_memory)?);
        }
        Ok((first..state.kernels.len()).map(KernelId).collect())
    }

    fn launch(&self, launch: &Launch) -> Result<()> {
        let state = self.state()?;
        match launch.persistent {
            Some(_) => self.enqueue_all(&state, &[Command::Launch(launch.clone())], None),
            None => self.enqueue_launch(&state, launch, true, 0),
        }
    }

    fn capture(&self, commands: &[Command]) -> Result<GraphId> {
        let mut state = self.state()?;
        state.favour_cache(commands)?;
        let graph = self.record(&state, || self.enqueue_all(&state, commands, None)).map_err(mark_out_of_memory)?;
        state.graphs.push(graph);
        Ok(GraphId(state.graphs.len() - 1))
    }

    fn replay(&self, graph: GraphId) -> Result<()> {
        let state = self.state()?;
        state.replay(state.graphs.get(graph.0).ok_or_else(|| DeviceError("the graph is another device's".into()))?)
    }

    fn synchronize(&self) -> Result<()> {
        self.state()?.wait()
    }

    fn mark(&self) -> Result<()> {
        let state = self.state()?;
        // SAFETY: the event and the stream are live.
        check(unsafe { sys::cuEventRecord(state.mark.handle, state.stream.handle) }, "marking the commands so far")
    }

    fn await_mark(&self) -> Result<()> {
        let state = self.state()?;
        // SAFETY: the event is live.
        check(unsafe { sys::cuEventSynchronize(state.mark.handle) }, "running kernels")
    }

    /// The commands and the events between them run as one graph, so that the host's pace does not count.
    fn time(&self, commands: &[Command]) -> Result<Vec<f64>> {
        let mut ends = vec![0; 8 * commands.len()];
        let notes = self.alloc(ends.len() as u64)?;
        self.zero(notes)?;
        let ran = self.state().and_then(|state| {
            let graph = self.record(&state, || self.enqueue_all(&state, commands, Some(notes.address())))?;
            state.replay(&graph).and_then(|()| state.wait())
        });
        ran.and_then(|()| self.download(&mut ends, notes)).and(self.free(notes))?;
        let mut latest = 0;
        let since_latest = |&end: &[u8; 8]| {
            let (earlier, end) = (latest, u64::from_le_bytes(end));
            latest = latest.max(end);
            if earlier == 0 { 0.0 } else { (latest - earlier) as f64 / 1e9 }
        };
        Ok(ends.as_chunks().0.iter().map(since_latest).collect())
    }
}
