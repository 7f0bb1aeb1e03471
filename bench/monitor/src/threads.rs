//! Timing work that several threads do at once.

use crate::best;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Instant;

/// Keeps this thread on the first or the last processor that it may use. Those are the least likely
/// to share a core.
fn take_processor(first: bool) {
    // SAFETY: zeros are an empty set, and each call is given the set's size.
    unsafe {
        let (mut allowed, mut one): (libc::cpu_set_t, libc::cpu_set_t) = std::mem::zeroed();
        assert_eq!(
            libc::sched_getaffinity(0, size_of_val(&allowed), &mut allowed),
            0
        );
        let mut all = (0..libc::CPU_SETSIZE as usize).filter(|&at| libc::CPU_ISSET(at, &allowed));
        let chosen = if first { all.next() } else { all.next_back() };
        libc::CPU_SET(chosen.expect("it runs somewhere"), &mut one);
        assert_eq!(libc::sched_setaffinity(0, size_of_val(&one), &one), 0);
    }
}

/// The best time in which all threads do a sample each: from the first one's start to the last one's
/// end, so that threads which take turns on one core gain nothing. `worker` gives a thread its
/// work, which takes the sample's number and a function to call where the timed part begins.
pub fn together<Work: FnMut(u64, &mut dyn FnMut())>(
    threads: u64,
    samples: u64,
    worker: impl Fn(u64) -> Work + Sync,
) -> f64 {
    let arrived = AtomicU64::new(0);
    // A thread that slept would start late.
    let meet = |meeting: u64| {
        arrived.fetch_add(1, SeqCst);
        while arrived.load(SeqCst) < meeting * threads {
            std::thread::yield_now();
        }
    };
    let spans_of = &|thread: u64| {
        take_processor(thread == 0);
        let mut work = worker(thread);
        let sample = |sample| {
            let mut start = None;
            work(sample, &mut || {
                meet(2 * sample + 1);
                start = Some(Instant::now());
            });
            let end = Instant::now();
            meet(2 * sample + 2);
            start.expect("the work starts its clock")..end
        };
        (0..samples).map(sample).collect::<Vec<_>>()
    };
    let spans = std::thread::scope(|scope| {
        let spawn = |thread| scope.spawn(move || spans_of(thread));
        let threads: Vec<_> = (0..threads).map(spawn).collect();
        let spans = (threads.into_iter()).map(|thread| thread.join().expect("the work succeeds"));
        spans.reduce(|a, b| {
            let pairs = a.into_iter().zip(b);
            (pairs.map(|(a, b)| a.start.min(b.start)..a.end.max(b.end))).collect()
        })
    });
    let spans = spans.expect("there is a thread").into_iter();
    let times = spans.map(|span| (span.end - span.start).as_secs_f64());
    best(times.collect())
}
