//! Brings a prefill the experts that the cache lacks. None of them joins the cache.

use sinter_codegen::{Arg, Bank, ExpertUse, LaunchList};
use sinter_device::{Buffer, Device, TRANSFER_LANES, Transfer};
use sinter_engine::EngineError;

use crate::expert_cache::{ExpertCache, Loan};
use crate::host_experts::add_transfer;
use crate::mailbox::MAX_CPU_PROMPT_ROWS;
use crate::prompt_share::PromptShare;

/// With fewer picks than this for each expert, so many go unpicked that it pays to wait for the router.
const STREAMING_PICKS: usize = 16;

/// With fewer picks than this, the kernels read what they need from pinned memory in less time than the host takes to look.
const STAGING_PICKS: usize = 1;

fn picks_each(banks: &[Bank], rows: usize) -> usize {
    let picks = rows * banks.iter().map(|bank| bank.chosen).sum::<usize>();
    picks / banks.iter().map(|bank| bank.experts).sum::<usize>().max(1)
}

pub fn streams(banks: &[Bank], rows: usize) -> bool {
    picks_each(banks, rows) >= STREAMING_PICKS
}

/// When a bank has a lane's buffer, counted in launches.
#[derive(Clone, Copy, Debug, PartialEq)]
struct BufferLease {
    lane: usize,
    free_from: usize,
    needed_at: usize,
}

/// `uses` has the first and last launch of each bank. A bank gets no lease if every buffer is still in use.
fn lease_buffers(uses: &[Option<(usize, usize)>], lanes: usize) -> Vec<Option<BufferLease>> {
    let mut order: Vec<_> = uses.iter().enumerate().filter_map(|(bank, &uses)| Some((uses?, bank))).collect();
    order.sort_unstable();
    let (mut leases, mut free_from) = (vec![None; uses.len()], vec![0; lanes]);
    for ((first, last), bank) in order {
        if let Some(lane) = (0..lanes).filter(|&lane| free_from[lane] <= first).min_by_key(|&lane| free_from[lane]) {
            leases[bank] = Some(BufferLease { lane, free_from: free_from[lane], needed_at: first });
            free_from[lane] = last + 1;
        }
    }
    leases
}

pub fn uses_of_banks(launch_list: &LaunchList, banks: usize) -> Vec<Option<(usize, usize)>> {
    let mut uses = vec![None; banks];
    for (at, launch) in launch_list.launches.iter().enumerate() {
        launch.experts.iter().for_each(|used| uses[used.bank].get_or_insert((at, at)).1 = at);
    }
    uses
}

enum Delivery {
    /// The copy engine brings all the absent ones while earlier layers compute.
    Streamed(Vec<Transfer>),
    /// The host waits for the router, and brings the chosen ones, but for those that it leaves to the CPU.
    Chosen(PromptShare),
}

/// The deliveries of one prefill. The kernels read whatever does not arrive from its pinned host copy.
pub struct PrefillStreaming {
    /// With each bank's number, in the order in which they are needed.
    leases: Vec<(usize, BufferLease, Delivery)>,
    loan: Loan,
    rows: usize,
    shares_with_cpu: bool,
}

impl Loan {
    /// Gives absent experts of a bank places in a lane's buffer, while there are any. The others are read over the link,
    /// which fails if they are not pinned, and would escape a limit.
    fn place(
        &self,
        cache: &ExpertCache,
        (bank, lane): (&Bank, usize),
        absent: &[usize],
    ) -> Result<Vec<(usize, Buffer)>, EngineError> {
        let (placed, left) = absent.split_at(absent.len().min(self.buffers[lane].len() / bank.expert_bytes));
        if left.iter().any(|expert| cache.is_link_limited || self.addresses[bank.first_expert + expert] == 0) {
            return Err(no_room());
        }
        let place = |(at, expert)| (bank.first_expert + expert, self.buffers[lane].entry(at, bank.expert_bytes));
        Ok(placed.iter().enumerate().map(place).collect())
    }
}

impl PrefillStreaming {
    /// The prefill has the pool's last `tail_bytes` for itself. With `in_place`, nothing pinned arrives.
    pub fn new(
        device: &dyn Device,
        cache: &mut ExpertCache,
        (banks, launch_list): (&[Bank], &LaunchList),
        rows: usize,
        tail_bytes: usize,
        in_place: bool,
    ) -> Result<PrefillStreaming, EngineError> {
        let widest = banks.iter().map(|bank| bank.experts).max().unwrap_or(0);
        let largest_bytes = banks.iter().map(|bank| bank.experts * bank.expert_bytes).max().unwrap_or(0);
        let may_read_in_place = cache.are_all_pinned && !cache.is_link_limited;
        let has_room = may_read_in_place || cache.bytes_before(tail_bytes) >= TRANSFER_LANES * largest_bytes;
        let streaming = !in_place && streams(banks, rows) && has_room;
        let shares_with_cpu =
            cache.uses_cpu && !in_place && !streaming && tail_bytes == 0 && rows <= MAX_CPU_PROMPT_ROWS;
        let staging = shares_with_cpu || cache.is_link_limited || !in_place && picks_each(banks, rows) >= STAGING_PICKS;
        let (lanes, max_experts) = match streaming {
            true => (TRANSFER_LANES, widest),
            false => (
                usize::from(staging || !may_read_in_place),
                banks.iter().map(|bank| rows * bank.chosen).fold(0, usize::max),
            ),
        };
        let loan = cache.lend(device, tail_bytes, lanes, max_experts)?;
        let (mut addresses, mut leases, mut streamed_bytes) = (loan.addresses.clone(), Vec::new(), 0);
        let (uses, server) = (uses_of_banks(launch_list, banks.len()), cache.server.lock()?);
        for (number, (bank, lease)) in banks.iter().zip(lease_buffers(&uses, lanes)).enumerate() {
            let is_pinned = !loan.addresses[bank.first_expert..][..bank.experts].contains(&0);
            match lease {
                Some(lease) if streaming && is_pinned => {
                    let absent =
                        Vec::from_iter((0..bank.experts).filter(|own| loan.is_absent[bank.first_expert + own]));
                    let mut transfers = Vec::new();
                    for (expert, to) in loan.place(cache, (bank, lease.lane), &absent)? {
                        let from =
                            server.store.pinned_home(expert).expect("an absent expert with an address is pinned");
                        add_transfer(&mut transfers, Transfer { to, from });
                        (addresses[expert], streamed_bytes) = (to.address(), streamed_bytes + to.len() as u64);
                    }
                    leases.push((number, lease, Delivery::Streamed(transfers)));
                }
                Some(lease) if staging || !is_pinned => {
                    leases.push((number, lease, Delivery::Chosen(Default::default())))
                }
                None if uses[number].is_some() && (!is_pinned || cache.is_link_limited) => return Err(no_room()),
                _ => {}
            }
        }
        drop(server);
        cache.streamed_bytes += streamed_bytes;
        leases.sort_by_key(|(_, lease, _)| lease.needed_at);
        cache.prefill_addresses.write(device, &addresses)?;
        Ok(PrefillStreaming { leases, loan, rows, shares_with_cpu })
    }

    /// Enqueues what goes before launch `at`, which has these `uses`, and says whether there was anything.
    pub fn before_launch(
        &mut self,
        device: &dyn Device,
        cache: &mut ExpertCache,
        banks: &[Bank],
        (at, uses): (usize, &[ExpertUse]),
        resolve: &dyn Fn(Arg) -> Buffer,
    ) -> Result<bool, EngineError> {
        let mut any = false;
        for (_, lease, delivery) in self.leases.iter().filter(|(_, lease, _)| lease.free_from == at) {
            if let Delivery::Streamed(transfers) = delivery {
                device.start_transfers(lease.lane, transfers)?;
                any = true;
            }
        }
        for used in uses {
            let Some(index) = self.leases.iter().position(|own| own.0 == used.bank) else { continue };
            let lease = self.leases[index].1;
            any |= lease.needed_at == at;
            if lease.needed_at == at && matches!(self.leases[index].2, Delivery::Chosen(_)) {
                let share =
                    self.bring_chosen(device, cache, (&banks[used.bank], lease.lane), used, resolve(used.route))?;
                self.leases[index].2 = Delivery::Chosen(share);
            }
            match &self.leases[index].2 {
                Delivery::Streamed(_) if lease.needed_at == at => device.await_transfers(lease.lane)?,
                Delivery::Chosen(share) if !share.experts.is_empty() => {
                    share.multiply(device, &mut *cache.server.lock()?, (used, self.rows), resolve)?;
                    device.await_transfers(usize::from(lease.needed_at < at))?;
                    any = true;
                }
                _ => {}
            }
        }
        Ok(any)
    }

    /// Waits for the router. If the CPU takes a share, the link's share is left on its way: the matrices of the first
    /// launch in lane 0, and the others in lane 1. Only a streaming prefill has other uses for those.
    fn bring_chosen(
        &self,
        device: &dyn Device,
        cache: &mut ExpertCache,
        (bank, lane): (&Bank, usize),
        used: &ExpertUse,
        route: Buffer,
    ) -> Result<PromptShare, EngineError> {
        let route = route.cast::<i64>().slice(..self.rows * bank.chosen).read(device)?;
        let route = Vec::from_iter(route.into_iter().map(|pick| pick.clamp(0, bank.experts as i64 - 1) as usize));
        let (mut is_wanted, mut server) = (vec![false; bank.experts], cache.server.lock()?);
        route.iter().for_each(|&expert| is_wanted[expert] = self.loan.is_absent[bank.first_expert + expert]);
        let absent = |is_wanted: &[bool]| Vec::from_iter((0..bank.experts).filter(|&expert| is_wanted[expert]));
        let share = match self.shares_with_cpu {
            true => PromptShare::choose(&server, bank, &route, &absent(&is_wanted)),
            false => PromptShare::default(),
        };
        let mut addresses = self.loan.addresses[bank.first_expert..][..bank.experts].to_vec();
        share.experts.iter().for_each(|&expert| (is_wanted[expert], addresses[expert]) = (false, cache.stand_in));
        let mut wanted = self.loan.place(cache, (bank, lane), &absent(&is_wanted))?;
        wanted.iter().for_each(|&(expert, to)| addresses[expert - bank.first_expert] = to.address());
        cache.prefill_addresses.slice(bank.first_expert..).write(device, &addresses)?;
        cache.streamed_bytes += (wanted.len() * bank.expert_bytes) as u64;
        cache.prompt_cpu_experts += share.experts.len() as u64;
        if share.experts.is_empty() {
            return server.store.bring(device, &wanted).map(|()| share);
        }
        let ends =
            used.linears.iter().map(|own| bank.matrices.get(own.matrix + 1).map_or(bank.expert_bytes, |next| next.2));
        let (first_bytes, mut lanes) = (ends.max().unwrap_or(0), [Vec::new(), Vec::new()]);
        wanted.retain(|&(expert, to)| {
            let Some(from) = server.store.pinned_home(expert) else { return true };
            let parts = lanes.iter_mut().zip([0..first_bytes, first_bytes..to.len()]).filter(|own| !own.1.is_empty());
            parts.for_each(|(lane, part)| lane.push(Transfer { to: to.slice(part.clone()), from: from.slice(part) }));
            false
        });
        if !wanted.is_empty() {
            server.store.bring(device, &wanted)?;
        }
        let mut lanes = lanes.iter().enumerate().filter(|own| !own.1.is_empty());
        lanes.try_for_each(|(lane, transfers)| device.start_transfers(lane, transfers))?;
        Ok(share)
    }
}

fn no_room() -> EngineError {
    EngineError("the GPU has no room for the absent experts that a layer needs. Lower --max-context".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_refilled_only_after_its_last_reader() {
        let lease = |lane, free_from, needed_at| Some(BufferLease { lane, free_from, needed_at });
        let uses = [Some((9, 12)), Some((2, 4)), None, Some((6, 11)), Some((10, 13)), Some((14, 15))];
        assert_eq!(
            lease_buffers(&uses, 2),
            [lease(0, 5, 9), lease(0, 0, 2), None, lease(1, 0, 6), None, lease(1, 12, 14)]
        );
    }
}
