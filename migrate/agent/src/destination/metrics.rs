//! The agent's figures, in the OpenMetrics text format of Prometheus, over HTTP.

use std::io::{self, Read, Write};
use std::net::TcpListener;
use std::time::Duration;

use anyhow::Result;
use nestedsgx_net::{DeadlineStream, Limiter};
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use super::listener::Listener;
use nestedsgx_migrate_core::Machine;
use nestedsgx_migrate_core::driver::{Device, PAGE};
use nestedsgx_migrate_core::journal::{self, Role};

const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const MAX_SCRAPERS: usize = 16;
const MAX_REQUEST: usize = 16 << 10;
const TIMEOUT: Duration = Duration::from_secs(30);

/// What the agent has counted since it started.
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

type Gauges = Family<Vec<(&'static str, &'static str)>, Gauge>;

// The registry ends each help text with a full stop, and each counter's name with `_total`.
fn register_agent(registry: &mut Registry, counters: &Counters, listener: &Listener) {
    let mut count = |name, help, counter: &Counter| registry.register(name, help, counter.clone());
    count(
        "migrations_begun",
        "Sessions opened by sources",
        &counters.begun,
    );
    count(
        "migrations_arrived",
        "Those that ended here",
        &counters.arrived,
    );
    count(
        "migrations_cancelled",
        "Those cancelled",
        &counters.cancelled,
    );
    count("refusals", "Requests that failed", &counters.refusals);
    count(
        "repeated_restores",
        "Restores after a kill",
        &counters.repeated_restores,
    );
    count("received_pages", "Sealed pages taken in", &counters.pages);
    count(
        "received_bytes",
        "Pages, images and messages",
        &counters.bytes,
    );
    count(
        "failed_handshakes",
        "Connections that did not authenticate",
        &listener.failed_handshakes,
    );
    let connections = Gauges::default();
    for (state, open) in [
        ("handshaking", listener.handshakes.count()),
        ("authenticated", listener.sources.count()),
    ] {
        connections
            .get_or_create(&vec![("state", state)])
            .set(open as i64);
    }
    registry.register("connections", "Open connections", connections);
}

fn register_machine(registry: &mut Registry, machine: &Machine) -> Result<()> {
    let (unfinished, migrations) = (journal::unfinished(machine)?, Gauges::default());
    for (role, name) in [(Role::Source, "source"), (Role::Destination, "destination")] {
        for step in ["attesting", "preparing", "paused", "committed", "lost"] {
            let here = unfinished
                .iter()
                .filter(|it| (it.role, it.step) == (role, step));
            let labels = vec![("role", name), ("step", step)];
            migrations.get_or_create(&labels).set(here.count() as i64);
        }
    }
    registry.register("migrations", "Unfinished migrations", migrations);
    let machine = Device::open()?.machine()?;
    let mut gauge =
        |name, help, value: u64| registry.register(name, help, ConstGauge::new(value as i64));
    gauge("enclaves", "Enclaves that exist", machine.enclaves);
    gauge("epc_bytes", "The EPC's size", machine.epc_pages * PAGE);
    gauge("epc_free_bytes", "Free EPC", machine.epc_free * PAGE);
    Ok(())
}

pub fn render(counters: &Counters, listener: &Listener, machine: &Machine) -> Result<String> {
    let (mut registry, mut text) = (Registry::with_prefix("nestedsgx"), String::new());
    register_agent(
        registry.sub_registry_with_prefix("agent"),
        counters,
        listener,
    );
    register_machine(&mut registry, machine)?;
    encode(&mut text, &registry)?;
    Ok(text)
}

/// Reads one request, and gives the status and the body that answer it.
fn respond(
    stream: &mut DeadlineStream,
    render: &impl Fn() -> Result<String>,
) -> io::Result<(&'static str, String)> {
    let (mut bytes, mut length) = (vec![0; MAX_REQUEST], 0);
    loop {
        let more = stream.read(&mut bytes[length..])?;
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
    let answer = |mut stream: DeadlineStream| {
        let (status, body) = respond(&mut stream, &render)?;
        let response = format!(
            "HTTP/1.1 {status}\r\nContent-Type: {CONTENT_TYPE}\r\n\
             Content-Length: {}\r\nConnection: close\r\n\r\n{body}",
            body.len()
        );
        stream.write_all(response.as_bytes())
    };
    Limiter::new(MAX_SCRAPERS).serve(
        listener,
        TIMEOUT,
        |_| false,
        |stream, _peer, _permit| drop(answer(stream)),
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
        let render = || Ok("figures\n".to_owned());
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
        assert_eq!(body, "figures\n");
        assert!(ask(b"GET / HTTP/1.1\r\n\r\n").starts_with("HTTP/1.1 404"));
        assert!(ask(b"POST /metrics HTTP/1.1\r\n\r\n").starts_with("HTTP/1.1 404"));
        assert!(ask(b"\x16").starts_with("HTTP/1.1 400"));
        let endless = [&b"GET /"[..], &[b'a'; MAX_REQUEST - 5]].concat();
        assert!(ask(&endless).starts_with("HTTP/1.1 400"));
    }
}
