//! What a move looks like from outside: one connection, with one request at a time.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

const THINKING: Duration = Duration::from_millis(10);
const RECONNECTING: Duration = Duration::from_millis(20);
const TIMEOUT: Duration = Duration::from_secs(900);
/// Throughput is counted over this long, and is back at nine tenths of what it was.
const WINDOW: Duration = Duration::from_secs(1);
const WINDOWS_BEFORE: u32 = 2;
/// How long after the move's end we wait for that.
const LINGER: Duration = Duration::from_secs(20);

#[derive(Deserialize, Serialize)]
pub struct Seen {
    pub steps_a_second: f64,
    pub longest_gap_ms: u64,
    /// From the source's last answer, if the throughput came back at all.
    pub recovery_ms: Option<u64>,
}

struct Server {
    ports: [u16; 2],
    /// An index of `ports`.
    machine: usize,
    connection: Option<BufReader<TcpStream>>,
}

impl Server {
    fn try_to_ask(&mut self, line: &str) -> io::Result<String> {
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => {
                let socket = TcpStream::connect((Ipv4Addr::LOCALHOST, self.ports[self.machine]))?;
                socket.set_read_timeout(Some(TIMEOUT))?;
                BufReader::new(socket)
            }
        };
        connection.get_mut().write_all(line.as_bytes())?;
        let mut answer = String::new();
        connection.read_line(&mut answer)?;
        if !answer.ends_with('\n') {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.connection = Some(connection);
        Ok(answer)
    }

    /// Repeats the request until one of the machines answers.
    fn ask(&mut self, line: &str) -> Result<i64> {
        let began = Instant::now();
        while began.elapsed() < TIMEOUT {
            if let Ok(answer) = self.try_to_ask(line) {
                return Ok(answer.trim().parse()?);
            }
            self.machine ^= 1;
            thread::sleep(RECONNECTING);
        }
        bail!("no server answers")
    }
}

/// The start of the first window with at least this many answers.
fn first_window_with(answers: &[Instant], count: usize) -> Option<Instant> {
    let is_quick = |run: &&[Instant]| run[count] - run[0] <= WINDOW;
    Some(answers.windows(count + 1).find(is_quick)?[0])
}

/// Takes the throughput of the server on the first port, and then runs `migrate` while it goes on.
pub fn watch_a_move<T: Send>(
    ports: [u16; 2],
    migrate: impl FnOnce() -> T + Send,
) -> Result<(T, Seen)> {
    let mut server = Server {
        ports,
        machine: 0,
        connection: None,
    };
    let mut number = server.ask("COUNT\n")?;
    let mut step = || {
        thread::sleep(THINKING);
        number += 1;
        let answer = server.ask(&format!("STEP {number}\n"))?;
        ensure!(
            answer == number,
            "step {number} failed: an earlier one was lost, or the enclave's data is wrong"
        );
        Ok((server.machine, Instant::now()))
    };

    let mut answers = [Vec::new(), Vec::new()];
    let (_, began) = step()?;
    let mut before = 0;
    while began.elapsed() < WINDOWS_BEFORE * WINDOW {
        answers[0] = vec![step()?.1];
        before += 1;
    }
    let steps_a_second = f64::from(before) / began.elapsed().as_secs_f64();
    let enough = (0.9 * steps_a_second * WINDOW.as_secs_f64()).ceil() as usize;

    let (result, back) = thread::scope(|scope| -> Result<_> {
        let moving = scope.spawn(migrate);
        let mut last_seen_moving = Instant::now();
        let back = loop {
            let (machine, time) = step()?;
            answers[machine].push(time);
            if !moving.is_finished() {
                last_seen_moving = time;
                continue;
            }
            let back = first_window_with(&answers[1], enough);
            if back.is_some() || last_seen_moving.elapsed() > LINGER {
                break back;
            }
        };
        Ok((moving.join().ok().context("the move failed")?, back))
    })?;

    let all = answers.concat();
    ensure!(!answers[1].is_empty(), "the destination never answered");
    ensure!(all.is_sorted(), "the source answered after the destination");
    let left = *answers[0].last().context("the source never answered")?;
    let gaps = all.windows(2).map(|pair| pair[1] - pair[0]);
    let seen = Seen {
        steps_a_second,
        longest_gap_ms: gaps.max().unwrap_or_default().as_millis() as u64,
        recovery_ms: back.map(|back| (back - left).as_millis() as u64),
    };
    Ok((result, seen))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_burst_is_not_the_throughput_coming_back() {
        let start = Instant::now();
        let at = |ms| start + Duration::from_millis(ms);
        let answers = [0, 10, 20, 2000, 3100, 3400, 3700, 4000].map(at);
        assert_eq!(first_window_with(&answers, 3), Some(at(3100)));
        assert_eq!(first_window_with(&answers, 4), None);
    }
}
