//! The calls on pages, a batch at a time: loading, paging, and sealing for a migration.

use crate::direct::Direct;
use crate::rig::moving::{Host, Move, step};
use crate::rig::*;
use crate::threads::together;
use crate::{Goal, best, row, seconds, yardsticks};
use serde_json::Value;

const BATCH: u64 = 512;
const BYTES: usize = (BATCH * PAGE_SIZE) as usize;
/// A page's `EADD` record, and 16 `EEXTEND` records with their chunks.
const MEASURED_BYTES: usize = BATCH as usize * (64 + 16 * (64 + 256));
const FIRST: u64 = 1 << 21;
const SAMPLES: u64 = 640;

/// One vCPU's list and buffer in the guest's memory.
struct Lane {
    list: u64,
    data: u64,
}

impl Lane {
    fn new(rig: &Rig) -> Self {
        let data = rig.put(rig.pages(BATCH), &vec![0x5au8; BYTES][..]);
        Self {
            list: rig.pages(6),
            data,
        }
    }

    fn aim(&self, rig: &Rig, batch: u64, flags: u64) {
        let op = |n| PageOp {
            offset: FIRST + (batch * BATCH + n) * PAGE_SIZE,
            address: self.data + n * PAGE_SIZE,
            flags,
            chunks: 0xffff,
            ..PageOp::default()
        };
        rig.put(self.list, &(0..BATCH).map(op).collect::<Vec<_>>()[..]);
    }

    fn time(&self, rig: &Rig, number: u32, id: u64) -> f64 {
        let vcpu = Direct::new(rig);
        seconds(|| assert_eq!(vcpu.call(number, [id, self.list, BATCH]), BATCH))
    }
}

fn image(batches: u64) -> Image {
    Image::with(|image| image.secs.size = (FIRST + batches * BYTES as u64).next_power_of_two())
}

/// A batch of `EADD` and `EEXTEND`, and OpenSSL over the same number of bytes.
fn loading(rig: &Rig, lane: &Lane, batches: u64) -> [f64; 2] {
    let stream = vec![0x5a; MEASURED_BYTES];
    let (mut ours, mut theirs) = (vec![], vec![]);
    for _ in 0..SAMPLES / batches {
        let id = rig.ecreate(&image(batches).secs).1;
        for batch in 0..batches {
            lane.aim(rig, batch, PT_REG | R | W);
            ours.push(lane.time(rig, call::EADD, id));
            theirs.push(yardsticks::openssl_sha256(&stream));
        }
        assert_eq!(rig.destroy(id), OK);
    }
    [ours, theirs].map(best)
}

/// `EWB`, `ELDU`, OpenSSL's sealing and opening, and `ring`'s sealing.
fn paging(rig: &Rig, lane: &Lane, id: u64, batches: u64) -> [f64; 5] {
    let (mut clear, mut sealed) = (vec![1; BYTES * batches as usize], vec![1; BYTES]);
    let mut samples: [Vec<f64>; 5] = Default::default();
    for batch in (0..SAMPLES).map(|sample| sample % batches) {
        lane.aim(rig, batch, 0);
        let (out, back) = (
            lane.time(rig, call::EWB, id),
            lane.time(rig, call::ELDU, id),
        );
        let clear = &mut clear[batch as usize * BYTES..][..BYTES];
        let [seal, open] = yardsticks::openssl_gcm(clear, &mut sealed).expect("OpenSSL works");
        let times = [out, back, seal, open, yardsticks::ring_gcm(clear)];
        (samples.iter_mut().zip(times)).for_each(|(samples, time)| samples.push(time));
    }
    samples.map(best)
}

/// The times in which one thread and two export a batch each of a frozen enclave, and then the same
/// for `ring` alone. Its threads share nothing, so they show what the host allows.
fn exporting(rig: &Rig, lanes: &[Lane], id: u64, batches: u64) -> [f64; 4] {
    const TURNS: u64 = 16;
    let (samples, mut times) = (2 * SAMPLES / TURNS, <[Vec<f64>; 4]>::default());
    for _ in 0..TURNS {
        for threads in [1, 2] {
            let export = |thread: u64| {
                let (lane, vcpu) = (&lanes[thread as usize], Direct::new(rig));
                move |sample: u64, start: &mut dyn FnMut()| {
                    lane.aim(rig, (sample * threads + thread) % batches, 0);
                    start();
                    assert_eq!(vcpu.call(step::EXPORT, [id, lane.list, BATCH]), BATCH);
                }
            };
            let ring = |_| {
                let mut pages = vec![1; BYTES * (batches / threads) as usize];
                move |sample: u64, start: &mut dyn FnMut()| {
                    let batch = (sample % (batches / threads)) as usize;
                    start();
                    yardsticks::ring_gcm(&mut pages[batch * BYTES..][..BYTES]);
                }
            };
            times[threads as usize - 1].push(together(threads, samples, export));
            times[threads as usize + 1].push(together(threads, samples, ring));
        }
    }
    times.map(best)
}

pub fn rows(suffix: &str, batches: u64) -> Vec<Value> {
    let host = |chip, epc_pages| {
        (Host::new(chip).with(|host| (host.epc_pages, host.table_pages) = (epc_pages, 1024))).boot()
    };
    let rig = host(1, batches * BATCH + 16);
    let lanes = [Lane::new(&rig), Lane::new(&rig)];
    let [load, sha] = loading(&rig, &lanes[0], batches);

    let mut image = image(batches);
    let offsets = (0..batches * BATCH).map(|page| FIRST + page * PAGE_SIZE);
    image
        .pages
        .extend(offsets.map(|offset| (offset, PT_REG | R | W, vec![0x5a; 4096])));
    let id = rig.load(&image);
    let [out, back, seal, open, ring] = paging(&rig, &lanes[0], id, batches);
    Move::begin(&rig, id, &host(2, 16)).freeze();
    let [one, two, ring_one, ring_two] = exporting(&rig, &lanes, id, batches);

    let rate = |time: f64| BYTES as f64 / time / 1e6;
    let (none, least) = (Goal::None, Goal::AtLeast);
    let (to_sha, to_gcm) = (
        "OpenSSL's SHA-256 of the measured bytes",
        "OpenSSL's AES-256-GCM",
    );
    let figures = [
        (
            "load.rate",
            rate(load),
            "MB/s",
            "EADD and EEXTEND".into(),
            none,
        ),
        (
            "load.rate_to_openssl",
            sha / load,
            "ratio",
            format!("EADD and EEXTEND to {to_sha}"),
            least(0.85),
        ),
        ("seal.rate", rate(out), "MB/s", "EWB".into(), none),
        (
            "seal.rate_to_openssl",
            seal / out,
            "ratio",
            format!("EWB to {to_gcm}"),
            least(1.0),
        ),
        (
            "seal.rate_to_ring",
            ring / out,
            "ratio",
            "EWB to ring in place, in the cache".into(),
            none,
        ),
        ("open.rate", rate(back), "MB/s", "ELDU".into(), none),
        (
            "open.rate_to_openssl",
            open / back,
            "ratio",
            format!("ELDU to {to_gcm}"),
            least(1.0),
        ),
        (
            "export.rate",
            rate(one),
            "MB/s",
            "EXPORT on 1 thread".into(),
            none,
        ),
        (
            "export.two_vcpus_to_one",
            2.0 * one / two,
            "ratio",
            "EXPORT on 2 threads to 1".into(),
            least(1.8),
        ),
        (
            "ring.two_threads_to_one",
            2.0 * ring_one / ring_two,
            "ratio",
            "ring on 2 threads that share nothing to 1".into(),
            none,
        ),
    ];
    let mebibytes = (batches as usize * BYTES) >> 20;
    let row = |(name, value, unit, what, goal): (&str, f64, &str, String, Goal)| {
        let method = format!("{what}, as whole calls of {BATCH} pages in {mebibytes} MiB");
        row(&format!("{name}{suffix}"), value, unit, &method, goal)
    };
    figures.map(row).into()
}
