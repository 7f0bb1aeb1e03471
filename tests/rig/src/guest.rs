//! The rig's program in a guest, and the lines of JSON that the host exchanges with it.

use crate::{Output, Process, Signal};
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::io;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// Starts a program, with its arguments.
    Start(Vec<String>),
    Write(u64, String),
    Signal(u64, i32),
    Peek(u64),
    Wait(u64, Duration),
    /// Ends a process, and forgets it.
    Forget(u64),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Reply {
    /// The handle by which requests name the process, and its PID.
    Started(u64, u32),
    Output(Output),
    Done,
    Failed(String),
}

fn reply(id: u64, reply: &Reply) {
    println!("{}", serde_json::json!([id, reply]));
}

fn start(words: &[String]) -> io::Result<Process> {
    let (program, arguments) = words.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    Process::new(Command::new(program).args(arguments), None)
}

/// Answers requests until stdin ends. The first reply, with the number 0, says that it is ready.
pub fn serve() -> io::Result<()> {
    let mut processes = HashMap::<u64, Arc<Process>>::new();
    reply(0, &Reply::Done);
    for line in io::stdin().lines() {
        let (id, request) = serde_json::from_str(&line?)?;
        let answer = match request {
            Request::Start(words) => start(&words).map(|process| {
                let pid = process.pid();
                processes.insert(id, Arc::new(process));
                Reply::Started(id, pid)
            }),
            Request::Write(handle, text) => processes[&handle].write(&text).map(|()| Reply::Done),
            Request::Signal(handle, number) => {
                let signal = Signal::from_named_raw(number).ok_or(io::ErrorKind::InvalidInput)?;
                processes[&handle].signal(signal);
                Ok(Reply::Done)
            }
            Request::Peek(handle) => Ok(Reply::Output(processes[&handle].peek())),
            Request::Wait(handle, timeout) => {
                let process = Arc::clone(&processes[&handle]);
                std::thread::spawn(move || reply(id, &Reply::Output(process.wait_for(timeout))));
                continue;
            }
            Request::Forget(handle) => {
                processes.remove(&handle);
                Ok(Reply::Done)
            }
        };
        reply(id, &answer.unwrap_or_else(|e| Reply::Failed(e.to_string())));
    }
    Ok(())
}
