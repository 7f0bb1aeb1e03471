//! The built `nestedsgx keyd` on SoftHSM2, asked by stand-ins for monitors whose reports come from
//! the simulator's AMD-SP. The cases with real monitors are in `tests/system`.

mod log;
mod loss;
mod machine;
mod officer;
mod rig;
mod setup;
mod shares;
mod tokens;
mod upgrade;

/// Runs `work` for each item at once, and gives the results.
fn race<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let start = std::sync::Barrier::new(items.len());
    let run = |item| {
        start.wait();
        work(item)
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (items.iter())
            .map(|item| scope.spawn(move || run(item)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    })
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T, String>, cause: &str) {
    match outcome {
        Ok(_) => panic!("not refused for {cause:?}"),
        Err(text) => assert!(text.contains(cause), "{text:?} lacks {cause:?}"),
    }
}
