//! AMD's key distribution service (VCEK specification 57230), behind a cache on disk.
//!
//! Nothing rests on the server, TLS or the cache: what they give is verified like any certificate.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use nestedsgx_abi::snp_report::{AttestationReport, SigningKey};
use nestedsgx_attest_core::product::Product;
use nestedsgx_attest_core::verify::{Anchors, Certificate, Chain, Role, key_name};
use rustix::fs::{FlockOperation, flock};
use ureq::http::Uri;
use ureq::tls::TlsConfig;

use crate::{Collateral, input};

pub const AMD_URL: &str = "https://kdsintf.amd.com";
/// AMD refuses a request that repeats one made less than this long ago.
const REPEAT_INTERVAL: Duration = Duration::from_secs(10);
/// The longest pause that a server can impose on us.
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);
const REVOCATION_LIST_AGE: Duration = Duration::from_secs(24 * 3600);

/// Where to download certificates from, and where to keep them.
///
/// The threads and processes that share a cache take turns, so a file is downloaded once, and a
/// pause that the server asks of one is kept by all.
#[derive(Clone, Debug)]
pub struct KeyServer {
    url: String,
    cache: PathBuf,
    /// How long one download may take, with the pauses that the server asks for.
    pub timeout: Duration,
}

/// A file on the server.
struct Resource<'a> {
    path: String,
    /// How long a cached copy serves without asking again.
    lifetime: Duration,
    /// What is not genuine is not cached, and not taken from the cache.
    is_genuine: &'a dyn Fn(&Collateral) -> bool,
}

impl KeyServer {
    /// `url` is [`AMD_URL`] or a mirror of it.
    pub fn new(url: &str, cache: &Path) -> Self {
        Self {
            url: url.trim_end_matches('/').to_owned(),
            cache: cache.to_owned(),
            timeout: Duration::from_secs(30),
        }
    }

    /// The VCEK for the report's chip and *reported* TCB.
    pub(crate) fn vcek(
        &self,
        report: &AttestationReport,
        anchors: &Anchors,
    ) -> Result<Collateral, String> {
        if report.chip_id == [0; 64] {
            return Err("the host masks the chip ID, so only it can name the VCEK".into());
        }
        // A root that is only pinned has to be downloaded first, with its ASK.
        let mut issuers = Collateral::default();
        if let [product @ Product::Venice] = products(report)? {
            let is_pinned_chain = |found: &Collateral| {
                let completed = anchors.completed_by(&found.certificates);
                let is_signed =
                    |one: &Certificate| completed.roots().any(|root| one.is_signed_by(root));
                found.certificates.len() == 2
                    && found.certificates.iter().all(is_signed)
                    && completed.roots().count() > anchors.roots().count()
            };
            issuers = self.cert_chain(SigningKey::Vcek, *product, &is_pinned_chain)?;
        }
        let is_genuine = |found: &Collateral| match &found.certificates[..] {
            [vcek] => {
                vcek.chip_id() == Some(report.chip_id)
                    && vcek.validity().1 >= crate::now()
                    && anchors
                        .chain(vcek, &issuers.certificates)
                        .is_ok_and(|chain| {
                            vcek.tcb(chain.product) == Ok(chain.product.tcb(report.reported_tcb))
                        })
            }
            _ => false,
        };
        let candidates = products(report)?.iter().map(|&product| Resource {
            path: vcek_path(report, product),
            lifetime: Duration::MAX,
            is_genuine: &is_genuine,
        });
        let mut found = self.get(&candidates.collect::<Vec<_>>())?;
        found.extend(issuers);
        Ok(found)
    }

    /// The certificates of the ASK or ASVK that issued `signing`, and of its root.
    pub(crate) fn issuers(
        &self,
        signing: &Certificate,
        anchors: &Anchors,
    ) -> Result<Collateral, String> {
        let (Role::Signing(key), Some(product)) = (signing.role(), signing.product()) else {
            return Err(format!("{} names no known product", signing.name()));
        };
        self.cert_chain(key, product, &|found| {
            anchors.chain(signing, &found.certificates).is_ok()
        })
    }

    fn cert_chain(
        &self,
        key: SigningKey,
        product: Product,
        is_genuine: &dyn Fn(&Collateral) -> bool,
    ) -> Result<Collateral, String> {
        self.get(&[Resource {
            path: format!("{}/v1/{product}/cert_chain", key_name(key).to_lowercase()),
            lifetime: Duration::MAX,
            is_genuine,
        }])
    }

    pub(crate) fn revocation_list(&self, chain: &Chain) -> Result<Collateral, String> {
        let Role::Signing(key) = chain.signing.role() else {
            return Err("the chain has no VCEK or VLEK".into());
        };
        self.get(&[Resource {
            path: format!("{}/v1/{}/crl", key_name(key).to_lowercase(), chain.product),
            lifetime: REVOCATION_LIST_AGE,
            is_genuine: &|found| matches!(&found.revocation_lists[..], [list] if list.is_signed_by(&chain.root)),
        }])
    }

    /// The first of `candidates` that the cache or the server has.
    fn get(&self, candidates: &[Resource<'_>]) -> Result<Collateral, String> {
        let cached = |fresh: bool| candidates.iter().find_map(|one| self.cached(one, fresh));
        if let Some(found) = cached(true) {
            return Ok(found);
        }
        let _turn = self.take_turn().map_err(|error| self.cache_error(&error))?;
        if let Some(found) = cached(true) {
            return Ok(found);
        }
        let mut errors = Vec::new();
        for resource in candidates {
            match self.download(resource) {
                Ok(found) => return Ok(found),
                Err(error) => errors.push(format!("{}/{}: {error}", self.url, resource.path)),
            }
        }
        // In an outage an older list is better than none. Its own dates say if it is stale.
        cached(false).ok_or_else(|| errors.join("; "))
    }

    fn file(&self, resource: &Resource<'_>) -> PathBuf {
        self.cache.join(resource.path.replace(['/', '?', '&'], "_"))
    }

    fn cached(&self, resource: &Resource<'_>, fresh: bool) -> Option<Collateral> {
        let file = self.file(resource);
        let found = Collateral::parse(&input::read(&file).ok()?).ok()?;
        let usable = !fresh || age(&file)? < resource.lifetime;
        (usable && (resource.is_genuine)(&found)).then_some(found)
    }

    fn take_turn(&self) -> io::Result<File> {
        fs::create_dir_all(&self.cache)?;
        let lock = File::create(self.cache.join("lock"))?;
        flock(&lock, FlockOperation::LockExclusive)?;
        Ok(lock)
    }

    fn cache_error(&self, error: &io::Error) -> String {
        format!(
            "cannot write to the cache {}: {error}",
            self.cache.display()
        )
    }

    fn download(&self, resource: &Resource<'_>) -> Result<Collateral, String> {
        // One slot for each product's VCEKs, so that bogus reports cannot fill the disk.
        let folder = resource.path.rsplit_once('/').unwrap_or_default().0;
        let failure = self
            .cache
            .join(format!("failed_{}", folder.replace('/', "_")));
        let request = format!("{}/{}\n", self.url, resource.path);
        let last = fs::read_to_string(&failure).unwrap_or_default();
        let recent = age(&failure).is_some_and(|age| age < REPEAT_INTERVAL);
        if let Some(error) = last.strip_prefix(&request).filter(|_| recent) {
            return Err(error.to_owned());
        }

        let outcome = self.request(request.trim_end()).and_then(|bytes| {
            let found = Collateral::parse(&bytes).ok().filter(resource.is_genuine);
            Ok((
                found.ok_or("the answer is not what was asked for, signed by AMD")?,
                bytes,
            ))
        });
        let written = match &outcome {
            Ok((_, bytes)) => fs::write(self.file(resource), bytes),
            Err(error) => fs::write(&failure, request + error),
        };
        written.map_err(|error| self.cache_error(&error))?;
        outcome.map(|(found, _)| found)
    }

    fn request(&self, url: &str) -> Result<Vec<u8>, String> {
        let uri: Uri = url.parse().map_err(|error| format!("{error}"))?;
        #[expect(
            deprecated,
            reason = "it lacks post-quantum key exchange, and we fetch public files"
        )]
        let provider = rustls::crypto::ring::default_provider().into();
        let tls = TlsConfig::builder().unversioned_rustls_crypto_provider(provider);
        let mut config = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_global(Some(self.timeout));
        if matches!(uri.host(), Some("127.0.0.1" | "[::1]" | "localhost")) {
            config = config.proxy(None);
        }
        let agent = config.build().new_agent();
        let (started, pause_file) = (Instant::now(), self.cache.join("pause"));
        loop {
            let pause = remaining_pause(&pause_file);
            if started.elapsed() + pause > self.timeout {
                let seconds = pause.as_secs() + 1;
                return Err(format!(
                    "the server limits requests; try again in {seconds} s"
                ));
            }
            std::thread::sleep(pause);
            let mut response = agent.get(&uri).call().map_err(|error| error.to_string())?;
            let retry_after = response.headers().get("retry-after");
            let seconds = retry_after.and_then(|value| value.to_str().ok()?.parse::<u64>().ok());
            let seconds = match (response.status().as_u16(), seconds) {
                (200, _) => {
                    let body = response
                        .body_mut()
                        .with_config()
                        .limit(input::MAX_SIZE as u64);
                    return body.read_to_vec().map_err(|error| error.to_string());
                }
                (429 | 503, Some(seconds)) => seconds.max(1),
                (429, None) => REPEAT_INTERVAL.as_secs(),
                _ => return Err(format!("the server answered {}", response.status())),
            };
            fs::write(&pause_file, seconds.to_string())
                .map_err(|error| self.cache_error(&error))?;
        }
    }
}

fn age(file: &Path) -> Option<Duration> {
    let written = fs::metadata(file).ok()?.modified().ok()?;
    Some(
        SystemTime::now()
            .duration_since(written)
            .unwrap_or_default(),
    )
}

/// `file` holds the seconds that the server asked us to wait when it was written.
fn remaining_pause(file: &Path) -> Duration {
    let asked = fs::read_to_string(file)
        .ok()
        .and_then(|text| text.parse().ok());
    let asked = Duration::from_secs(asked.unwrap_or(0)).min(LONGEST_PAUSE);
    asked.saturating_sub(age(file).unwrap_or(Duration::MAX))
}

/// The products that a report may be from. This only picks what to ask for: the chain decides.
fn products(report: &AttestationReport) -> Result<&'static [Product], String> {
    let short_id = report.chip_id[Product::Turin.chip_id_size()..] == [0; 56];
    Ok(match (report.version, report.cpuid) {
        (2, _) if short_id => &[Product::Turin],
        (2, _) => &[Product::Milan, Product::Genoa],
        (_, [0x19, 0x00..=0x0f, _]) => &[Product::Milan],
        // Bergamo and Siena are under Genoa's root.
        (_, [0x19, 0x10..=0x1f | 0xa0..=0xaf, _]) => &[Product::Genoa],
        (_, [0x1a, 0x00..=0x1f, _]) => &[Product::Turin],
        (_, [0x1a, 0x50..=0x5f | 0xc0..=0xcf, _]) => &[Product::Venice],
        (_, [family, model, _]) => {
            return Err(format!(
                "no root is known for CPU family {family:#x}, model {model:#x}"
            ));
        }
    })
}

fn vcek_path(report: &AttestationReport, product: Product) -> String {
    let chip = hex::encode(&report.chip_id[..product.chip_id_size()]);
    let tcb = product.tcb(report.reported_tcb);
    if product.has_extended_tcb() {
        return format!(
            "vcek/v1/{product}/{chip}?fmcSPL={:02}&teeSPL={:02}&snpSPL={:02}",
            tcb.fmc, tcb.tee, tcb.snp
        );
    }
    let fmc = if product.has_fmc() {
        format!("fmcSPL={:02}&", tcb.fmc)
    } else {
        String::new()
    };
    format!(
        "vcek/v1/{product}/{chip}?{fmc}blSPL={:02}&teeSPL={:02}&snpSPL={:02}&ucodeSPL={:02}",
        tcb.bootloader, tcb.tee, tcb.snp, tcb.microcode
    )
}
