//! Where the sub-hosts are, and how to log in. Their passwords never leave this file as text.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use nestedsgx_attest::input;
use redis::cluster::ClusterClient;
use redis::io::tcp::TcpSettings;
use redis::{
    Client, ClientTlsConfig, ConnectionAddr, ConnectionInfo, ConnectionLike, ErrorKind,
    IntoConnectionInfo, RedisError, RedisResult, TlsCertificates, Value,
};
use rustls::pki_types::PrivateKeyDer;
use serde::{Deserialize, Serialize};

use nestedsgx_net::tls;

const MAX_SUB_HOSTS: usize = 64;
/// Enough for a cluster's redirections. We connect anew after any other failure.
const CLUSTER_RETRIES: u32 = 2;
const MAX_MESSAGE: usize = 300;

/// For `rediss://` URLs, in PEM or DER. Without an authority, the system's are used.
#[derive(Default)]
pub struct TlsFiles {
    pub authority: Option<PathBuf>,
    /// A certificate and its key.
    pub client: Option<(PathBuf, PathBuf)>,
}

/// The same, as PEM.
#[derive(Clone, Default, Deserialize, Serialize)]
struct Tls {
    authority: Option<String>,
    client: Option<(String, String)>,
}

fn certificates(path: &Path, option: &str) -> Result<String> {
    let encode = |der: &[u8]| pem::encode(&pem::Pem::new("CERTIFICATE", der));
    let found = tls::certificates(path, option)?;
    Ok(found.iter().map(|der| encode(der)).collect())
}

impl Tls {
    fn read(files: &TlsFiles) -> Result<Self> {
        let client = |(certificate, key): &(PathBuf, PathBuf)| {
            let key = tls::private_key(key, "--spill-key")?;
            let label = match key {
                PrivateKeyDer::Pkcs1(_) => "RSA PRIVATE KEY",
                PrivateKeyDer::Sec1(_) => "EC PRIVATE KEY",
                _ => "PRIVATE KEY",
            };
            let key = pem::encode(&pem::Pem::new(label, key.secret_der()));
            Ok::<_, Error>((certificates(certificate, "--spill-cert")?, key))
        };
        let authority = |path: &PathBuf| certificates(path, "--spill-ca");
        Ok(Self {
            authority: files.authority.as_ref().map(authority).transpose()?,
            client: files.client.as_ref().map(client).transpose()?,
        })
    }

    fn for_redis(&self) -> TlsCertificates {
        // The client builds its TLS settings on the process's provider.
        let _ = tls::default_provider().install_default();
        let client = |(certificate, key): (String, String)| ClientTlsConfig {
            client_cert: certificate.into(),
            client_key: key.into(),
        };
        TlsCertificates {
            client_tls: self.client.clone().map(client),
            root_cert: self.authority.clone().map(Into::into),
        }
    }
}

/// One server, or one cluster. It has no `Debug`, which would show the password.
#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct SubHost {
    url: String,
    /// Its host and port.
    pub name: String,
    /// Of a cluster, so that it can be found when the URL's node is down. Else there are none.
    nodes: Vec<(String, u16)>,
    tls: Option<Tls>,
}

impl SubHost {
    /// The URL is in no error: a mistake may have put the password anywhere in it.
    fn parse(url: &str, tls: &Tls) -> Result<Self> {
        const FORM: &str = "it must be redis://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE], or \
            rediss:// for TLS, with any of / ? # @ % in the password written as %XX";
        let url = url.trim();
        let info = url.into_connection_info().ok().context(FORM)?;
        let (_, rest) = url.split_once("://").context(FORM)?;
        let (_, tail) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        ensure!(!tail.contains('@'), FORM);
        let tls = match info.addr() {
            ConnectionAddr::Tcp(..) => None,
            ConnectionAddr::TcpTls { insecure: true, .. } => {
                bail!("#insecure is not supported: name the server's authority with --spill-ca")
            }
            ConnectionAddr::TcpTls { .. } => Some(tls.clone()),
            _ => bail!("both machines must reach a sub-host, so it cannot be a Unix socket"),
        };
        Ok(Self {
            url: url.into(),
            name: info.addr().to_string(),
            nodes: Vec::new(),
            tls,
        })
    }

    fn info(&self) -> RedisResult<ConnectionInfo> {
        let info = self.url.as_str().into_connection_info()?;
        Ok(info.set_tcp_settings(TcpSettings::default().set_nodelay(true)))
    }

    /// A failure in words that are safe to log. The server chose some of them.
    pub fn explain(&self, error: RedisError) -> Error {
        let mut text = match (error.kind(), error.code()) {
            (ErrorKind::AuthenticationFailed, _) | (_, Some("WRONGPASS")) => {
                "it refuses the user or the password".into()
            }
            (_, Some("NOAUTH")) => "it needs a password, as in redis://:PASSWORD@HOST".into(),
            (_, Some("OOM")) => "it is full: raise its maxmemory".into(),
            _ if error.is_timeout() => "it does not answer".into(),
            _ => error.to_string(),
        };
        if let Some(password) = (self.info().iter()).find_map(|it| it.redis_settings().password()) {
            text = text.replace(password, "***");
        }
        if text.contains("UnknownIssuer") {
            text += ": name its authority with --spill-ca";
        } else if text.contains("CertificateRequired") {
            text += ": give --spill-cert and --spill-key";
        }
        let printable = |letter: char| if letter.is_control() { ' ' } else { letter };
        let text: String = text.chars().take(MAX_MESSAGE).map(printable).collect();
        anyhow!("sub-host {}: {text}", self.name)
    }

    pub fn connect(&self, timeout: Duration) -> RedisResult<Box<dyn ConnectionLike + Send>> {
        let info = self.info()?;
        if self.nodes.is_empty() {
            let client = match &self.tls {
                Some(tls) => Client::build_with_tls(info, tls.for_redis())?,
                None => Client::open(info)?,
            };
            let connection = client.get_connection_with_timeout(timeout)?;
            connection.set_read_timeout(Some(timeout))?;
            connection.set_write_timeout(Some(timeout))?;
            return Ok(Box::new(connection));
        }

        let seed = |(host, port): (String, u16)| match self.tls {
            Some(_) => ConnectionAddr::TcpTls {
                host,
                port,
                insecure: false,
                tls_params: None,
            },
            None => ConnectionAddr::Tcp(host, port),
        };
        let others = (self.nodes.iter()).map(|node| info.clone().set_addr(seed(node.clone())));
        let mut builder = ClusterClient::builder([info.clone()].into_iter().chain(others))
            .retries(CLUSTER_RETRIES)
            .connection_timeout(timeout)
            .response_timeout(timeout)
            .tcp_settings(info.tcp_settings().clone());
        if let Some(tls) = &self.tls {
            builder = builder.certs(tls.for_redis());
        }
        let connection = builder.build()?.get_connection()?;
        connection.set_write_timeout(Some(timeout))?;
        Ok(Box::new(connection))
    }

    /// Finds out whether the URL names a node of a cluster.
    fn discover(&mut self, timeout: Duration) -> RedisResult<()> {
        let mut connection = self.connect(timeout)?;
        let slots = redis::cmd("CLUSTER").arg("SLOTS").query(&mut *connection);
        let ranges: Vec<Vec<Value>> = match slots {
            // A server alone has no such command, or its user need not be allowed it.
            Err(error) if matches!(error.code(), Some("ERR" | "NOPERM")) => return Ok(()),
            slots => slots?,
        };
        for node in ranges.iter().flat_map(|range| range.iter().skip(2)) {
            if let Some([Value::BulkString(host), Value::Int(port), ..]) = node.as_sequence() {
                let host = String::from_utf8_lossy(host).into_owned();
                self.nodes.push((host, *port as u16));
            }
        }
        // A node that knows no address for itself gives an empty one.
        let own = self.name.rsplit_once(':').unwrap_or_default().0;
        for (host, _) in self.nodes.iter_mut().filter(|(host, _)| host.is_empty()) {
            *host = own.into();
        }
        self.nodes.sort();
        self.nodes.dedup();
        Ok(())
    }
}

/// The servers or clusters among which an enclave's groups of pages are dealt out, in this order.
#[derive(Clone, Deserialize, Serialize)]
#[serde(try_from = "Vec<SubHost>")]
pub struct SubHosts(Vec<SubHost>);

impl TryFrom<Vec<SubHost>> for SubHosts {
    type Error = String;

    fn try_from(hosts: Vec<SubHost>) -> Result<Self, String> {
        match hosts.len() {
            1..=MAX_SUB_HOSTS => Ok(Self(hosts)),
            count => Err(format!(
                "1 to {MAX_SUB_HOSTS} sub-hosts are needed, not {count}"
            )),
        }
    }
}

impl SubHosts {
    /// Connects to each once.
    pub fn find(urls: &[String], files: &TlsFiles) -> Result<Self> {
        let tls = Tls::read(files)?;
        let parse = |(url, number): (&String, usize)| {
            SubHost::parse(url, &tls).with_context(|| format!("sub-host URL number {number}"))
        };
        let hosts: Vec<_> = urls.iter().zip(1..).map(parse).collect::<Result<_>>()?;
        let mut hosts = Self::try_from(hosts).map_err(Error::msg)?;
        ensure!(
            hosts.iter().any(|host| host.tls.is_some())
                || (tls.authority.is_none() && tls.client.is_none()),
            "--spill-ca and --spill-cert are for TLS, whose URLs begin with rediss://"
        );
        for host in &mut hosts.0 {
            let found = host.discover(super::store::TIMEOUT);
            found.map_err(|error| host.explain(error))?;
        }
        Ok(hosts)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &SubHost> {
        self.0.iter()
    }
}

/// The URLs in a file, one to a line. Blank lines, and those that begin with `#`, are skipped.
pub fn urls_in(path: &Path) -> Result<Vec<String>> {
    let bytes = input::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let text = input::text(&bytes);
    let lines = text.split(['\n', '\r']).map(str::trim);
    let urls = lines.filter(|line| !line.is_empty() && !line.starts_with('#'));
    let urls: Vec<String> = urls.map(Into::into).collect();
    ensure!(!urls.is_empty(), "{} holds no URL", path.display());
    Ok(urls)
}
