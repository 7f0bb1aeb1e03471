//! Cleaning up after Ctrl-C, which does not reach the rig's processes in their own groups.

use crate::paths::folder_prefix;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use std::fs;
use std::path::{Path, PathBuf};

fn entries(folder: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.path())
}

fn stop_children() {
    let lists = entries("/proc/self/task").flat_map(|it| fs::read_to_string(it.join("children")));
    let lists: String = lists.collect();
    let pids = lists.split_whitespace().flat_map(str::parse);
    let children: Vec<Pid> = pids.filter_map(Pid::from_raw).collect();
    for &child in &children {
        let _ = kill_process(child, Signal::TERM);
        let _ = kill_process(child, Signal::CONT);
    }
    for child in children {
        let _ = waitpid(Some(child), WaitOptions::empty());
    }
}

fn remove_folders() {
    let ours = std::env::temp_dir().join(folder_prefix());
    let is_ours = |path: &PathBuf| path.to_string_lossy().starts_with(&*ours.to_string_lossy());
    for folder in entries(std::env::temp_dir()).filter(is_ours) {
        let _ = fs::remove_dir_all(folder);
    }
}

/// From now on, a signal that ends this program first stops its children and removes its folders.
pub fn clean_up_on_interrupt() {
    let mut signals = Signals::new([SIGHUP, SIGINT, SIGTERM]).expect("cannot handle signals");
    std::thread::spawn(move || {
        let signal = signals.forever().next().expect("nothing closes it");
        // A thread that misses its machine must neither complain nor start another.
        std::panic::set_hook(Box::new(|_| {
            loop {
                std::thread::park();
            }
        }));
        stop_children();
        remove_folders();
        let _ = signal_hook::low_level::emulate_default_handler(signal);
    });
}
