//! Answers the requests of a running step: finds the missing experts, and multiplies by those that fall to the CPU. A
//! prefill borrows the same parts from the engine's thread.

use std::time::Instant;

use sinter_codegen::abi::{CpuPick, CpuProduct, ExpertCopy, HostReply, HostRequest, Miss, REQUEST_STEP};
use sinter_cpu::{ExpertProduct, ExpertWork, RecordMatrix, warm_experts};
use sinter_device::Buffer;
use sinter_engine::EngineError;
use sinter_weights::Model;

use crate::cpu_share::{CpuShare, Rate, matrices_of};
use crate::host_experts::{HostExpertStore, Place};
use crate::mailbox::{Contents, Mailbox};

/// What a request to the CPU takes whatever its size, on an H100's host: the threads start, prepare their inputs and
/// end unevenly.
const JOB_SECONDS: f64 = 6e-6;
/// The same with the trip to the host and back.
pub const TRIP_SECONDS: f64 = JOB_SECONDS + 4e-6;

pub struct CpuSide {
    pub share: CpuShare,
    /// By bank.
    matrices: Vec<Vec<RecordMatrix>>,
    /// As `CpuShare::cpu`, for the work of prompts.
    pub prompt_rate: Rate,
}

/// The layer that is being served.
#[derive(Default)]
struct Layer {
    bank: usize,
    misses: Vec<Miss>,
    /// By miss.
    places: Vec<Place>,
    picks: Vec<CpuPick>,
}

pub struct MissServer {
    pub cpu: Option<CpuSide>,
    pub store: HostExpertStore,
    pub mailbox: Mailbox,
    layer: Layer,
    /// Nothing is served from a failure until the cache has been repaired.
    pub failure: Option<EngineError>,
}

impl CpuSide {
    pub fn new(model: &Model, store: &HostExpertStore, share: CpuShare) -> Result<Self, EngineError> {
        let matrices = store.banks.iter().map(|bank| matrices_of(model, bank, share.arithmetic));
        Ok(CpuSide { matrices: matrices.collect::<Result<_, _>>()?, prompt_rate: share.cpu, share })
    }
}

impl MissServer {
    pub fn new(store: HostExpertStore, mailbox: Mailbox, cpu: Option<CpuSide>) -> MissServer {
        MissServer { cpu, store, mailbox, layer: Layer::default(), failure: None }
    }

    /// As `HostReply::cpu_cost`.
    pub fn cpu_cost(&self) -> f32 {
        self.cpu.as_ref().map_or(0.0, |cpu| cpu.share.cpu.seconds_per_byte / cpu.share.link.seconds_per_byte) as f32
    }

    /// As `abi::ExpertCache::trip_bytes`.
    pub fn trip_bytes(&self) -> f32 {
        self.cpu.as_ref().map_or(0.0, |cpu| TRIP_SECONDS / cpu.share.link.seconds_per_byte) as f32
    }

    fn reply(&self, number: u32) {
        self.mailbox.signals.reply(HostReply { number, cpu_cost: self.cpu_cost(), ..Default::default() });
    }

    /// Does the request that was posted last.
    pub fn serve(&mut self) -> Result<(), EngineError> {
        let request = self.mailbox.signals.request();
        let turn = request.number % REQUEST_STEP;
        // A device that has given up may have written one request over another.
        if self.mailbox.signals.device_gave_up() {
            return Ok(());
        } else if turn <= 1 {
            self.find_misses(request)?;
        }
        if turn == 0 {
            return Ok(());
        }
        let (started, products) = (Instant::now(), &request.products[..request.product_count as usize]);
        let Layer { bank, ref places, ref mut picks, .. } = self.layer;
        let (first_whole, matrices) = ((request.fetches + request.divided) as usize, &self.store.banks[bank].matrices);
        let first_miss = if turn == 1 { request.fetches as usize } else { first_whole };
        picks.retain(|own| own.miss as usize >= first_miss);
        let cpu = self.cpu.as_ref().expect("only a program that shares with the CPU posts products");
        let mut experts: Vec<&[u8]> = vec![&[]; places.len()];
        for miss in first_miss..places.len() {
            experts[miss] = self.store.bytes(places[miss]);
        }
        cpu.multiply(&self.store, self.mailbox.contents(), (bank, &experts, picks), products, &|_| false)?;
        let (seconds, count) = (started.elapsed().as_secs_f64(), places.len() - first_miss);
        self.reply(request.number);

        let bytes: usize = products.iter().map(|own| matrices[own.matrix as usize].1.bytes()).sum();
        let share = &mut self.cpu.as_mut().expect("it has just multiplied").share;
        share.cpu.observe((seconds - JOB_SECONDS).max(seconds / 2.0), (count * bytes) as f64);
        // The next launch most likely reads the matrices after these.
        let next = products.iter().map(|own| own.matrix as usize + 1).max().unwrap_or(0);
        let Some(&(_, _, offset)) = matrices.get(next).filter(|_| first_whole < experts.len()) else { return Ok(()) };
        warm_experts(&share.crew, &experts[first_whole..], offset)
    }

    /// Brings every miss into memory, and tells the device where those are that it reads itself.
    fn find_misses(&mut self, request: HostRequest) -> Result<(), EngineError> {
        let (Contents { misses, picks, .. }, layer, store) =
            (self.mailbox.contents(), &mut self.layer, &mut self.store);
        let (first_expert, fetches) = (request.first_expert as usize, request.fetches as usize);
        layer.bank = store.banks.partition_point(|bank| bank.first_expert < first_expert);
        misses[..request.misses as usize].clone_into(&mut layer.misses);
        picks[..request.cpu_picks as usize].clone_into(&mut layer.picks);
        store.begin_request();
        layer.places.clear();
        if store.are_all_pinned() {
            for miss in &layer.misses {
                layer.places.push(store.hold(first_expert + miss.expert as usize).expect("all are pinned"));
            }
            return Ok(());
        }

        let experts = Vec::from_iter(layer.misses.iter().map(|miss| first_expert + miss.expert as usize));
        let homes = Vec::from_iter(experts.iter().map(|&expert| store.hold(expert)));
        let over_link = if self.cpu.is_some() { fetches + request.divided as usize } else { experts.len() };
        let mut unfilled = Vec::new();
        for (miss, (&expert, home)) in experts.iter().zip(homes).enumerate() {
            let place = match home {
                Some(home) if miss >= over_link || store.buffer(home).is_some() => home,
                Some(_) => store.bounce_place(expert),
                None => store.make_room(expert),
            };
            unfilled.extend((home != Some(place)).then_some((expert, place)));
            layer.places.push(place);
        }
        if !unfilled.is_empty() {
            self.store.fill(&unfilled, self.cpu.as_ref().map(|cpu| &*cpu.share.crew))?;
        }
        for (miss, &place) in self.layer.places[..over_link].iter().enumerate() {
            let evicted = self.layer.misses[miss].evicted.try_into().ok();
            let write_back = (miss < fetches).then(|| self.store.exchange((experts[miss], place), evicted));
            let [from, write_back] =
                [self.store.buffer(place), write_back.flatten()].map(|own| own.map_or(0, Buffer::address));
            let source = ExpertCopy { from: from.into(), write_back: write_back.into(), ..Default::default() };
            self.mailbox.contents().sources[miss] = source;
        }
        self.reply(request.number - request.number % REQUEST_STEP);
        Ok(())
    }
}

impl CpuSide {
    /// Works out one launch's products for some picks of a bank, from the mailbox's inputs into its sums.
    pub fn multiply(
        &self,
        store: &HostExpertStore,
        Contents { inputs, sums, .. }: Contents,
        (bank, experts, picks): (usize, &[&[u8]], &[CpuPick]),
        products: &[CpuProduct],
        is_interleaved: &dyn Fn(usize) -> bool,
    ) -> Result<(), EngineError> {
        let (matrices, bank, mut all) = (&self.matrices[bank], &store.banks[bank], Vec::with_capacity(products.len()));
        for &CpuProduct { matrix, input_offset, vectors } in products {
            all.push(ExpertProduct {
                matrix: &matrices[matrix as usize],
                offset: bank.matrices[matrix as usize].2,
                input: &inputs[input_offset as usize..],
                vectors: vectors as usize,
                is_interleaved: is_interleaved(all.len()),
            });
        }
        ExpertWork { experts, picks, chosen: bank.chosen, products: &all }.multiply(&self.share.crew, sums)
    }
}
