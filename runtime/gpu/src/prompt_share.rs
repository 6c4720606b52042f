//! The CPU's part in a short prompt. Most absent experts have only a pick or two there, and the CPU multiplies by those
//! in less time than the link takes to bring them. The link brings the others meanwhile.

use std::time::Instant;

use sinter_codegen::abi::{CpuPick, CpuProduct};
use sinter_codegen::{Arg, Bank, ExpertUse};
use sinter_device::{Buffer, Device};
use sinter_engine::EngineError;

use crate::host_experts::Place;
use crate::mailbox::input_bytes;
use crate::miss_server::MissServer;

/// What each further pick adds to an expert's time on the CPU, which reads and decodes the weights only once.
const FURTHER_PICK_COST: f64 = 0.4;

/// The experts of one bank that fall to the CPU.
#[derive(Default)]
pub struct PromptShare {
    /// Within the bank.
    pub experts: Vec<usize>,
    places: Vec<Place>,
    picks: Vec<CpuPick>,
    /// In experts with one pick.
    cost: f64,
}

fn cost_of(picks: usize) -> f64 {
    1.0 + FURTHER_PICK_COST * (picks - 1) as f64
}

/// How many of the experts with these rising counts of picks to take, so that the CPU ends no later than the link, which
/// also has `others` to bring. `cpu_cost` is the CPU's time for an expert with one pick, over the link's.
fn affordable(picks: &[usize], others: usize, cpu_cost: f64) -> usize {
    let (mut cpu_time, all) = (0.0, picks.len() + others);
    let fits = |&(taken, &picks): &(usize, &usize)| {
        cpu_time += cpu_cost * cost_of(picks);
        cpu_time < (all - taken) as f64
    };
    picks.iter().enumerate().take_while(fits).count()
}

impl PromptShare {
    /// `route` has the expert of each pick, and `absent` those of them that the cache lacks, each once.
    pub fn choose(server: &MissServer, bank: &Bank, route: &[usize], absent: &[usize]) -> PromptShare {
        let Some(cpu) = &server.cpu else { return PromptShare::default() };
        let mut counts = vec![0; bank.experts];
        route.iter().for_each(|&expert| counts[expert] += 1);
        let in_memory = |&expert: &usize| Some((expert, server.store.home(bank.first_expert + expert)?));
        let mut taken = Vec::from_iter(absent.iter().filter_map(in_memory));
        taken.sort_by_key(|own| counts[own.0]);
        let cpu_cost = cpu.prompt_rate.seconds_per_byte / cpu.share.link.seconds_per_byte;
        let picks = Vec::from_iter(taken.iter().map(|own| counts[own.0]));
        taken.truncate(affordable(&picks, absent.len() - taken.len(), cpu_cost));

        let mut miss_of = vec![None; bank.experts];
        taken.iter().zip(0..).for_each(|(own, miss)| miss_of[own.0] = Some(miss));
        let cost = picks[..taken.len()].iter().map(|&picks| cost_of(picks)).sum();
        let picks = route.iter().zip(0..).filter_map(|(&expert, pick)| Some(CpuPick { pick, miss: miss_of[expert]? }));
        let (experts, places) = taken.into_iter().unzip();
        PromptShare { experts, places, picks: picks.collect(), cost }
    }

    /// Waits for a launch's inputs, and leaves its sums in the mailbox.
    pub fn multiply(
        &self,
        device: &dyn Device,
        server: &mut MissServer,
        (used, rows): (&ExpertUse, usize),
        resolve: &dyn Fn(Arg) -> Buffer,
    ) -> Result<(), EngineError> {
        let MissServer { cpu: Some(cpu), store, mailbox, .. } = server else { return Ok(()) };
        let (bank, mut products, mut end, mut bytes) = (&store.banks[used.bank], Vec::<CpuProduct>::new(), 0, 0);
        for linear in &used.linears {
            let shared = used.linears.iter().zip(&products).find(|(other, _)| other.input == linear.input);
            let input_offset = shared.map_or(end as u32, |(_, product)| product.input_offset);
            if shared.is_none() {
                let length = input_bytes(bank, linear, rows);
                device.copy(mailbox.inputs().slice(end..), resolve(linear.input).slice(..length))?;
                end += length;
            }
            products.push(CpuProduct { matrix: linear.matrix as u32, input_offset, vectors: linear.vectors as u32 });
            bytes += bank.matrices[linear.matrix].1.bytes();
        }
        device.synchronize()?;
        let (started, experts) = (Instant::now(), Vec::from_iter(self.places.iter().map(|&place| store.bytes(place))));
        let is_interleaved = |at: usize| used.linears[at].is_interleaved;
        cpu.multiply(store, mailbox.contents(), (used.bank, &experts, &self.picks), &products, &is_interleaved)?;
        cpu.prompt_rate.observe(started.elapsed().as_secs_f64(), self.cost * bytes as f64);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cpu_takes_the_least_picked_experts_until_it_would_end_last() {
        assert_eq!(affordable(&[1; 9], 0, 0.5), 6);
        assert_eq!(affordable(&[1, 1, 1, 6, 6, 6, 6, 6, 6], 0, 0.5), 5);
        assert_eq!([affordable(&[1; 4], 0, 10.0), affordable(&[1; 4], 100, 10.0)], [0, 4]);
    }
}
