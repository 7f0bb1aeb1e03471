//! A message is one line of JSON: `{"version":2,"message":...}`. An answer's message is
//! `{"Ok":...}`, or `{"Err":"the cause"}`.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

pub const VERSION: u32 = 2;
/// Room for the status of ten thousand machines.
const MAX_BYTES: u64 = 2 << 20;

#[derive(Deserialize, Serialize)]
struct Envelope<T> {
    version: u32,
    message: T,
}

pub fn send(stream: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(&Envelope {
        version: VERSION,
        message,
    })?;
    line.push(b'\n');
    stream.write_all(&line)?;
    stream.flush()
}

/// The inner error says why what arrived is no message.
pub fn receive<T: DeserializeOwned>(stream: &mut impl Read) -> io::Result<Result<T, String>> {
    let mut line = Vec::new();
    BufReader::new(stream.take(MAX_BYTES)).read_until(b'\n', &mut line)?;
    if line.ends_with(b"\n") {
        Ok(parse(&line))
    } else if line.len() as u64 == MAX_BYTES {
        Ok(Err("a message can have at most 2 MiB".into()))
    } else {
        Err(ErrorKind::UnexpectedEof.into())
    }
}

fn parse<T: DeserializeOwned>(line: &[u8]) -> Result<T, String> {
    // The error would quote the sender's text, at any length.
    let foreign = |_| "the message is not one of a key service's".to_owned();
    let Envelope::<IgnoredAny> { version, .. } = serde_json::from_slice(line).map_err(foreign)?;
    if version != VERSION {
        return Err(format!(
            "the message has version {version}, and this release speaks version {VERSION}"
        ));
    }
    let envelope: Envelope<T> = serde_json::from_slice(line).map_err(foreign)?;
    Ok(envelope.message)
}

#[cfg(test)]
mod tests {
    use super::*;
    use nestedsgx_net::DeadlineStream;
    use std::net::{TcpListener, TcpStream};
    use std::time::Duration;

    #[test]
    fn a_message_is_one_line_and_anything_else_is_named() {
        let mut line = Vec::new();
        send(&mut line, &7).unwrap();
        assert_eq!(line, b"{\"version\":2,\"message\":7}\n");
        let read = |mut bytes: &[u8]| receive::<u8>(&mut bytes).map_err(|error| error.kind());
        let cause = |bytes: &[u8]| read(bytes).unwrap().unwrap_err();
        assert_eq!(read(&line), Ok(Ok(7)));
        assert_eq!(read(line.trim_ascii()), Err(ErrorKind::UnexpectedEof));
        assert!(cause(b"{\"version\":1,\"message\":[]}\n").contains("version 1"));
        assert!(cause(b"GET /\n").contains("not one of"));
        assert!(cause(&vec![b' '; 3 << 20]).contains("at most"));
    }

    #[test]
    fn a_trickle_does_not_put_off_the_deadline() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut sender = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        std::thread::spawn(move || {
            while sender.write_all(b" ").is_ok() {
                std::thread::sleep(Duration::from_millis(10));
            }
        });
        let socket = listener.accept().unwrap().0;
        let mut timed = DeadlineStream::new(socket, Duration::from_millis(100)).unwrap();
        let error = receive::<u8>(&mut timed).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
    }
}
