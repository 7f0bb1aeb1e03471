//! The agent's figures, in Prometheus's text format, over HTTP.

use std::fmt::Write as _;
use std::io::{self, Read, Write};
use std::net::TcpListener;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use nestedsgx_lobby::{Lobby, Timed};

use super::door::Door;
use crate::driver::{Device, PAGE};
use crate::journal::{self, Role};

const MAX_SCRAPERS: usize = 16;
const MAX_REQUEST: usize = 16 << 10;
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, amount: usize) {
        self.0.fetch_add(amount as u64, Relaxed);
    }
}

/// Since the agent started.
#[derive(Default)]
pub struct Counters {
    pub begun: Counter,
    pub arrived: Counter,
    pub cancelled: Counter,
    pub refusals: Counter,
    pub repeated_restores: Counter,
    pub pages: Counter,
    pub bytes: Counter,
}

#[derive(Default)]
struct Exposition(String);

impl Exposition {
    /// Each sample is its labels and its value. A name that ends in `_total` is a counter's.
    fn family(&mut self, name: &str, help: &str, samples: &[(String, u64)]) {
        let kind = match name.ends_with("_total") {
            true => "counter",
            false => "gauge",
        };
        let _ = writeln!(self.0, "# HELP nestedsgx_{name} {help}");
        let _ = writeln!(self.0, "# TYPE nestedsgx_{name} {kind}");
        for (labels, value) in samples {
            let _ = writeln!(self.0, "nestedsgx_{name}{labels} {value}");
        }
    }

    fn one(&mut self, name: &str, help: &str, value: u64) {
        self.family(name, help, &[(String::new(), value)]);
    }

    fn count(&mut self, name: &str, help: &str, counter: &Counter) {
        self.one(
            &format!("agent_{name}_total"),
            help,
            counter.0.load(Relaxed),
        );
    }

    fn agent(&mut self, counters: &Counters, door: &Door) {
        let Counters {
            begun,
            arrived,
            cancelled,
            refusals,
            repeated_restores: again,
            pages,
            bytes,
        } = counters;
        self.count("migrations_begun", "Sessions opened by sources.", begun);
        self.count("migrations_arrived", "Those that ended here.", arrived);
        self.count("migrations_cancelled", "Those called off.", cancelled);
        self.count("refusals", "Requests that failed.", refusals);
        self.count("repeated_restores", "Restores after a kill.", again);
        self.count("received_pages", "Sealed pages taken in.", pages);
        self.count("received_bytes", "Pages, images and messages.", bytes);
        self.one(
            "agent_failed_handshakes_total",
            "Connections that did not authenticate.",
            door.turned_away.load(Relaxed),
        );
        let open = |state, count: usize| (format!("{{state=\"{state}\"}}"), count as u64);
        let connections = [
            open("handshaking", door.strangers.occupied()),
            open("authenticated", door.sources.occupied()),
        ];
        self.family("agent_connections", "Open connections.", &connections);
    }

    fn machine(&mut self) -> Result<()> {
        let (unfinished, mut samples) = (journal::unfinished()?, Vec::new());
        for (role, name) in [(Role::Source, "source"), (Role::Destination, "destination")] {
            for step in ["attesting", "preparing", "paused", "committed", "lost"] {
                let here = unfinished
                    .iter()
                    .filter(|it| (it.role, it.step) == (role, step));
                let labels = format!("{{role=\"{name}\",step=\"{step}\"}}");
                samples.push((labels, here.count() as u64));
            }
        }
        self.family("migrations", "Unfinished migrations.", &samples);
        let machine = Device::open()?.machine()?;
        self.one("enclaves", "Enclaves that exist.", machine.enclaves);
        self.one("epc_bytes", "The EPC's size.", machine.epc_pages * PAGE);
        self.one("epc_free_bytes", "Free EPC.", machine.epc_free * PAGE);
        Ok(())
    }
}

pub fn render(counters: &Counters, door: &Door) -> Result<String> {
    let mut exposition = Exposition::default();
    exposition.agent(counters, door);
    exposition.machine()?;
    Ok(exposition.0)
}

/// Reads one request, and gives the status and the body that answer it.
fn judge(
    visitor: &mut Timed,
    render: &impl Fn() -> Result<String>,
) -> io::Result<(&'static str, String)> {
    let (mut bytes, mut length) = (vec![0; MAX_REQUEST], 0);
    loop {
        let more = visitor.read(&mut bytes[length..])?;
        length += more;
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut headers);
        let parsed = request.parse(&bytes[..length]);
        let path = request.path.and_then(|path| path.split('?').next());
        return Ok(match (parsed, request.method, path) {
            (Ok(httparse::Status::Partial), ..) if more > 0 && length < MAX_REQUEST => continue,
            (Ok(httparse::Status::Partial) | Err(_), ..) => ("400 Bad Request", String::new()),
            (_, Some("GET"), Some("/metrics")) => match render() {
                Ok(text) => ("200 OK", text),
                Err(error) => ("500 Internal Server Error", format!("{error:#}\n")),
            },
            _ => ("404 Not Found", "There is only GET /metrics.\n".into()),
        });
    }
}

pub fn serve(listener: &TcpListener, render: impl Fn() -> Result<String> + Sync) -> ! {
    let answer = |mut visitor: Timed| {
        let (status, body) = judge(&mut visitor, &render)?;
        let response = format!(
            "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
             Content-Length: {}\r\nConnection: close\r\n\r\n{body}",
            body.len()
        );
        visitor.write_all(response.as_bytes())
    };
    Lobby::new(MAX_SCRAPERS).serve(
        listener,
        PATIENCE,
        |_| false,
        |visitor, _peer, _seat| drop(answer(visitor)),
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::net::TcpStream;

    #[test]
    fn a_scrape_gets_past_idle_connections_and_nothing_else_is_served() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let render = || {
            let (mut exposition, pages) = (Exposition::default(), Counter::default());
            pages.add(7);
            exposition.count("pages", "Help.", &pages);
            Ok(exposition.0)
        };
        std::thread::spawn(move || serve(&listener, render));
        let connect = |_| TcpStream::connect(address).unwrap();
        let _idle: Vec<_> = (0..2 * MAX_SCRAPERS).map(connect).collect();
        let ask = |request: &[u8]| {
            let (mut socket, mut answer) = (connect(0), String::new());
            for byte in request {
                socket.write_all(&[*byte]).unwrap();
            }
            socket.read_to_string(&mut answer).unwrap();
            answer
        };
        let answer = ask(b"GET /metrics?a=b HTTP/1.1\r\nHost: x\r\n\r\n");
        let (head, body) = answer.split_once("\r\n\r\n").unwrap();
        assert!(head.starts_with("HTTP/1.1 200 OK\r\n"));
        assert!(head.contains(&format!("Content-Length: {}\r\n", body.len())));
        assert_eq!(
            body,
            "# HELP nestedsgx_agent_pages_total Help.\n\
             # TYPE nestedsgx_agent_pages_total counter\n\
             nestedsgx_agent_pages_total 7\n"
        );
        assert!(ask(b"GET / HTTP/1.1\r\n\r\n").starts_with("HTTP/1.1 404"));
        assert!(ask(b"POST /metrics HTTP/1.1\r\n\r\n").starts_with("HTTP/1.1 404"));
        assert!(ask(b"\x16").starts_with("HTTP/1.1 400"));
        let endless = [&b"GET /"[..], &[b'a'; MAX_REQUEST - 5]].concat();
        assert!(ask(&endless).starts_with("HTTP/1.1 400"));
    }
}
