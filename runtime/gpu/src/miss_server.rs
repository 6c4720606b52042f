//! Answers the requests of a running step: finds the missing experts, multiplies by those that fall to the CPU, and
//! then starts their admission. A prefill borrows the same parts from the engine's thread.

use std::time::Instant;

use sinter_codegen::abi::{CpuPick, CpuProduct, ExpertCopy, HostReply, HostRequest, Miss, REQUEST_STEP};
use sinter_cpu::{ExpertProduct, ExpertWork, RecordMatrix, warm_experts};
use sinter_device::{Buffer, Device, Transfer};
use sinter_engine::EngineError;
use sinter_weights::Model;

use crate::admissions::Admissions;
use crate::cpu_share::{CpuShare, Rate, matrices_of};
use crate::host_experts::{HostExpertStore, Place};
use crate::mailbox::{Contents, Mailbox};

/// What a launch's trip to the host and back adds to the step, beyond the hits that compute meanwhile.
pub const ROUND_TRIP_SECONDS: f64 = 4e-6;

#[rustfmt::skip] fn stat(turn: usize, experts: u32, started: Instant) { thread_local!(static S: std::cell::RefCell<(Option<Instant>, [[f64; 4]; 3])> = Default::default()); S.with_borrow_mut(|(last, s)| { let gap = last.map_or(0.0, |l| (started - l).as_secs_f64().min(1e-3)); let r = &mut s[turn.min(2)]; r[0] += 1.0; r[1] += experts as f64; r[2] += started.elapsed().as_secs_f64() * 1e6; r[3] += gap * 1e6; *last = Some(Instant::now()); if turn == 2 && r[0] == 2000.0 { tracing::info!("STAT experts, us, gap before: {:.1?}", [1, 2].map(|t| [1, 2, 3].map(|i| s[t][i] / s[t][0]))); *s = Default::default(); } }) } // KNOB
pub struct CpuSide {
    pub share: CpuShare,
    /// By bank.
    matrices: Vec<Vec<RecordMatrix>>,
    pub admissions: Admissions,
    /// As `CpuShare::cpu`, for the work of prompts.
    pub prompt_rate: Rate,
}

/// The layer that is being served.
#[derive(Default)]
struct Layer {
    request: HostRequest,
    bank: usize,
    misses: Vec<Miss>,
    /// By miss.
    places: Vec<Place>,
    picks: Vec<CpuPick>,
    cpu_seconds: f64,
}

pub struct MissServer {
    /// Its admissions end before the memory that they use is freed.
    pub cpu: Option<CpuSide>,
    pub store: HostExpertStore,
    pub mailbox: Mailbox,
    /// By slot.
    slots: Vec<Buffer>,
    layer: Layer,
    /// Nothing is served from a failure until the cache has been repaired.
    pub failure: Option<EngineError>,
}

impl CpuSide {
    pub fn new(
        device: &dyn Device,
        model: &Model,
        store: &HostExpertStore,
        share: CpuShare,
    ) -> Result<Self, EngineError> {
        let matrices = store.banks.iter().map(|bank| matrices_of(model, bank, share.arithmetic));
        Ok(CpuSide {
            matrices: matrices.collect::<Result<_, _>>()?,
            // SAFETY: the cache settles its server before the device is dropped, and the server drops this first.
            admissions: Admissions::new(unsafe { device.mover() }?, share.link),
            prompt_rate: share.cpu,
            share,
        })
    }
}

impl MissServer {
    pub fn new(store: HostExpertStore, mailbox: Mailbox, slots: Vec<Buffer>, cpu: Option<CpuSide>) -> MissServer {
        MissServer { cpu, store, mailbox, slots, layer: Layer::default(), failure: None }
    }

    /// As `HostReply::cpu_cost`.
    pub fn cpu_cost(&self) -> f32 {
        #[rustfmt::skip] static COST: std::sync::LazyLock<usize> = std::sync::LazyLock::new(|| sinter_codegen::knob("X_COST", 0)); // KNOB
        #[rustfmt::skip] let () = if *COST > 0 { return *COST as f32 / 100.0; }; // KNOB
        self.cpu.as_ref().map_or(0.0, |cpu| cpu.share.cpu.seconds_per_byte / cpu.admissions.seconds_per_byte()) as f32
    }

    fn reply(&self, number: u32) {
        let arrived = self.cpu.as_ref().map_or(0, |cpu| cpu.admissions.arrived as u32);
        self.mailbox.signals.reply(HostReply { number, failed: 0, arrived, cpu_cost: self.cpu_cost() });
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
        let Layer { bank, ref places, ref picks, .. } = self.layer;
        let cpu = self.cpu.as_ref().expect("only a program that shares with the CPU posts products");
        let mut experts: Vec<&[u8]> = vec![&[]; places.len()];
        for miss in request.fetches as usize..places.len() {
            experts[miss] = self.store.bytes(places[miss]);
        }
        cpu.multiply(&self.store, self.mailbox.contents(), (bank, &experts, picks), products, &|_| false)?;
        self.layer.cpu_seconds += started.elapsed().as_secs_f64() + ROUND_TRIP_SECONDS;
        self.reply(request.number);
        #[rustfmt::skip] let () = stat(turn as usize, request.misses - request.fetches, started); // KNOB
        #[rustfmt::skip] static WARM: std::sync::LazyLock<usize> = std::sync::LazyLock::new(|| sinter_codegen::knob("X_WARM", 1)); // KNOB
        #[rustfmt::skip] let () = if request.is_last == 0 && *WARM == 0 { return Ok(()); }; // KNOB
        if request.is_last != 0 {
            return self.admit();
        }
        // The next launch most likely reads the matrices after these.
        let next = products.iter().map(|own| own.matrix as usize + 1).max().unwrap_or(0);
        let later = self.store.banks[bank].matrices.get(next);
        later.map_or(Ok(()), |&(_, _, offset)| warm_experts(&cpu.share.crew, &experts, offset))
    }

    /// Brings every miss into memory, and tells the device where those are that it reads itself.
    fn find_misses(&mut self, request: HostRequest) -> Result<(), EngineError> {
        let (Contents { misses, picks, .. }, layer, store) =
            (self.mailbox.contents(), &mut self.layer, &mut self.store);
        let (first_expert, fetches) = (request.first_expert as usize, request.fetches as usize);
        if let Some(cpu) = &mut self.cpu {
            cpu.admissions.yield_link(request.fetched_bytes.saturating_sub(layer.request.fetched_bytes));
        }
        (layer.request, layer.cpu_seconds) = (request, 0.0);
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
        let (over_link, mut unfilled) = (if self.cpu.is_some() { fetches } else { experts.len() }, Vec::new());
        for (miss, (&expert, home)) in experts.iter().zip(homes).enumerate() {
            let place = match home {
                Some(home) if miss >= over_link || store.buffer(home).is_some() => home,
                Some(_) => store.bounce_place(expert),
                None => store.make_room(expert),
            };
            unfilled.extend((home != Some(place)).then_some((expert, place)));
            layer.places.push(place);
        }
        self.fill(&unfilled)?;
        for (miss, &place) in self.layer.places[..over_link].iter().enumerate() {
            let evicted = self.layer.misses[miss].evicted.try_into().ok();
            let write_back = (miss < fetches).then(|| self.store.exchange((experts[miss], place), evicted, None));
            let [from, write_back] =
                [self.store.buffer(place), write_back.flatten()].map(|own| own.map_or(0, Buffer::address));
            let source = ExpertCopy { from: from.into(), write_back: write_back.into(), ..Default::default() };
            self.mailbox.contents().sources[miss] = source;
        }
        self.fill(&[])?;
        self.reply(request.number - request.number % REQUEST_STEP);
        Ok(())
    }

    /// Waits until the places that the store has handed out are free, and fills some.
    fn fill(&mut self, wanted: &[(usize, Place)]) -> Result<(), EngineError> {
        let ticket = std::mem::take(&mut self.store.must_await);
        self.cpu.as_mut().map_or(Ok(()), |cpu| cpu.admissions.await_ticket(ticket))?;
        if wanted.is_empty() { Ok(()) } else { self.store.fill(wanted, self.cpu.as_ref().map(|cpu| &*cpu.share.crew)) }
    }

    /// Ends a layer in which the CPU had a part.
    fn admit(&mut self) -> Result<(), EngineError> {
        let HostRequest { first_expert, misses, fetches, admissions, .. } = self.layer.request;
        for miss in fetches as usize..(fetches + admissions) as usize {
            let (Miss { expert, slot, evicted, .. }, mut place) = (self.layer.misses[miss], self.layer.places[miss]);
            let (expert, slot) = (first_expert as usize + expert as usize, self.slots[slot as usize]);
            if self.store.buffer(place).is_none() {
                place = self.store.bounce_place(expert);
                self.fill(&[(expert, place)])?;
            }
            let (Some(cpu), Some(from)) = (&mut self.cpu, self.store.buffer(place)) else { continue };
            let ticket = Some(cpu.admissions.next_ticket());
            let write_back = self.store.exchange((expert, place), evicted.try_into().ok(), ticket);
            let (write_back, after) = (write_back.map(|to| Transfer { to, from: slot }), self.store.must_await);
            cpu.admissions.push(write_back, Transfer { to: slot, from }, after);
        }
        self.store.must_await = 0;
        let bytes = (misses - fetches) as usize * self.store.banks[self.layer.bank].expert_bytes;
        self.cpu.iter_mut().for_each(|cpu| cpu.share.cpu.observe(self.layer.cpu_seconds, bytes as f64));
        Ok(())
    }

    /// Returns whether admissions are still on their way.
    pub fn advance_admissions(&mut self) -> Result<bool, EngineError> {
        let Some(CpuSide { admissions, .. }) = &mut self.cpu else { return Ok(false) };
        admissions.advance().map(|()| !admissions.is_idle())
    }

    /// Waits for every admission, and returns the last ticket.
    pub fn settle(&mut self) -> Result<u64, EngineError> {
        let Some(CpuSide { admissions, .. }) = &mut self.cpu else { return Ok(0) };
        admissions.await_ticket(u64::MAX).map(|()| admissions.arrived)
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
