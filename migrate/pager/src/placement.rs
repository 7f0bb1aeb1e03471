//! Which pages go to the main host: those that were used most recently.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use nestedsgx_migrate_core::driver::{PAGE, SAMPLE_PAGES, Sample};

/// As many as a score has bits for, beside the two below.
pub const SAMPLES: u32 = 6;
const PRESENT: u8 = 1;
const RESIDENT: u8 = 2;

/// A score for each page, by enclave and block. A later sample outweighs all earlier ones together.
#[derive(Default)]
pub struct Scores(BTreeMap<(usize, u64), Vec<u8>>);

impl Scores {
    /// `round` counts from 0, and is below [`SAMPLES`].
    pub fn add(&mut self, round: u32, enclave: usize, sample: &Sample) {
        let block = self.0.entry((enclave, sample.offset));
        let scores = block.or_insert_with(|| vec![0; SAMPLE_PAGES]);
        for (page, score) in scores.iter_mut().enumerate() {
            let bit = |bits: &[u8]| bits[page / 8] >> (page % 8) & 1;
            *score |= (bit(&sample.present) * PRESENT)
                | (bit(&sample.resident) * RESIDENT)
                | (bit(&sample.used) << (2 + round));
        }
    }

    /// The best `room` pages of all the enclaves together.
    pub fn best(&self, room: u64) -> Placement {
        let mut places = [0_u64; 256];
        for &score in self.0.values().flatten() {
            places[usize::from(score)] += 1;
        }
        places[0] = 0;
        let mut left = room;
        for count in places.iter_mut().rev() {
            *count = left.min(*count);
            left -= *count;
        }

        let mut runs: Vec<(usize, u64, u64)> = Vec::new();
        for (&(enclave, block), scores) in &self.0 {
            for (&score, offset) in scores.iter().zip((block..).step_by(PAGE as usize)) {
                let Some(fewer) = places[usize::from(score)].checked_sub(1) else {
                    continue;
                };
                places[usize::from(score)] = fewer;
                match runs.last_mut() {
                    Some(run) if run.0 == enclave && run.2 == offset => run.2 += PAGE,
                    _ => runs.push((enclave, offset, offset + PAGE)),
                }
            }
        }
        Placement(runs)
    }
}

/// The main host's pages, in order: an enclave, and where a run of them begins and ends.
#[derive(Deserialize, Serialize)]
pub struct Placement(Vec<(usize, u64, u64)>);

impl Placement {
    pub fn is_hot(&self, enclave: usize, offset: u64) -> bool {
        let after = (self.0).partition_point(|run| (run.0, run.1) <= (enclave, offset));
        (self.0[..after].last()).is_some_and(|run| run.0 == enclave && offset < run.2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FAR_BLOCK: u64 = 1 << 40;

    /// Each mask is of the block's first eight pages.
    fn sample(offset: u64, present: u8, resident: u8, used: u8) -> Sample {
        let bits = |mask| std::array::from_fn(|byte| if byte == 0 { mask } else { 0 });
        Sample {
            offset,
            present: bits(present),
            resident: bits(resident),
            used: bits(used),
        }
    }

    #[test]
    fn pages_rank_by_their_last_use_and_then_by_residence() {
        let mut scores = Scores::default();
        for round in 0..SAMPLES {
            let is_last = round == SAMPLES - 1;
            let used = if is_last { 0 } else { 0b0100 } | if round == 0 { 0b1000 } else { 0 };
            scores.add(round, 0, &sample(0, 0b1111, 0b1110, used));
            scores.add(round, 1, &sample(FAR_BLOCK, 1, 1, is_last.into()));
        }
        let ranked = [
            (1, FAR_BLOCK),
            (0, 2 * PAGE),
            (0, 3 * PAGE),
            (0, PAGE),
            (0, 0),
        ];
        for room in 0..8 {
            let placement = scores.best(room as u64);
            for (rank, &(enclave, offset)) in ranked.iter().enumerate() {
                assert_eq!(placement.is_hot(enclave, offset), rank < room);
            }
            assert!(!placement.is_hot(0, 4 * PAGE) && !placement.is_hot(1, 0));
        }
    }

    #[test]
    fn equal_pages_never_take_more_than_the_room() {
        let mut scores = Scores::default();
        scores.add(0, 0, &sample(0, 0xff, 0xff, 0xff));
        assert_eq!(scores.best(3).0, [(0, 0, 3 * PAGE)]);
    }
}
