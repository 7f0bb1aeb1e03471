//! The certificate of a running RA-TLS server.

use std::io;
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, ClientConnection, DigitallySignedStruct, SignatureScheme};

/// A certificate whose key a server has used in a handshake with us. Nothing else of it is verified.
pub struct ServerCertificate(Vec<u8>);

impl ServerCertificate {
    /// Makes a TLS handshake with `address`, which is `HOST:PORT`, and sends no data.
    pub fn fetch(address: &str, timeout: Duration) -> io::Result<Self> {
        let deadline = Instant::now() + timeout;
        let mut socket = connect(address, deadline)?;
        let host = address.rsplit_once(':').unwrap_or_default().0;
        let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned());
        let mut tls = ClientConnection::new(config()?, name.map_err(io::Error::other)?)
            .map_err(io::Error::other)?;
        while tls.is_handshaking() || tls.wants_write() {
            let left = Some(time_left(deadline)?);
            socket.set_read_timeout(left)?;
            socket.set_write_timeout(left)?;
            let moved = match tls.wants_write() {
                true => tls.write_tls(&mut socket),
                false => tls.read_tls(&mut socket),
            };
            match moved {
                Ok(0) => return Err(io::Error::other("the server hung up in the TLS handshake")),
                Err(error) if !is_transient(&error) => return Err(error),
                _ => {}
            }
            tls.process_new_packets()
                .map_err(|error| io::Error::other(format!("the TLS handshake failed: {error}")))?;
        }
        tls.send_close_notify();
        // The server's proof stands whether or not it hears our goodbye.
        let _ = tls.write_tls(&mut socket);
        let own = tls.peer_certificates().and_then(<[_]>::first);
        let own = own.ok_or_else(|| io::Error::other("the server sent no certificate"))?;
        Ok(Self(own.to_vec()))
    }

    pub fn der(&self) -> &[u8] {
        &self.0
    }
}

fn is_transient(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
    )
}

fn time_left(deadline: Instant) -> io::Result<Duration> {
    let left = Some(deadline.saturating_duration_since(Instant::now()));
    left.filter(|left| !left.is_zero())
        .ok_or_else(|| io::Error::new(io::ErrorKind::TimedOut, "the server did not answer in time"))
}

fn connect(address: &str, deadline: Instant) -> io::Result<TcpStream> {
    let addresses = address
        .to_socket_addrs()
        .map_err(|error| match error.kind() {
            io::ErrorKind::InvalidInput => io::Error::other("the address must be HOST:PORT"),
            _ => error,
        })?;
    let mut last = io::Error::other("the host has no address");
    for one in addresses {
        match TcpStream::connect_timeout(&one, time_left(deadline)?) {
            Ok(socket) => return Ok(socket),
            Err(error) => last = error,
        }
    }
    Err(last)
}

fn config() -> io::Result<Arc<ClientConfig>> {
    #[expect(
        deprecated,
        reason = "it lacks post-quantum key exchange, and we send no data"
    )]
    let provider = rustls::crypto::ring::default_provider();
    let verifier = KeyHolder(provider.signature_verification_algorithms);
    let config = ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_no_client_auth();
    Ok(config.into())
}

/// Checks only that the server holds its certificate's key. The quote vouches for that key later.
#[derive(Debug)]
struct KeyHolder(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for KeyHolder {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
