//! One attempt to finish a migration. The monitor's state and the journal say where to go on.

use std::fs;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use nestedsgx_abi::protocol::migration::state;

use super::pages::Sender;
use super::{Event, Migration, Mode, Report, images};
use crate::handshake::Handshake;
use crate::link::Link;
use crate::message::{Request, Started};
use nestedsgx_migrate_core::criu::{PROCESSOR, Run};
use nestedsgx_migrate_core::driver::{Enclave, PAGE, Session, Step};
use nestedsgx_migrate_core::network::Network;
use nestedsgx_migrate_core::tree::Survey;
use nestedsgx_migrate_core::{Criu, layout};

/// The note that the destination has all our roots, and none need travel.
const SAME_ROOTS: &str = "same-roots";

/// What one command has counted, over all its attempts.
#[derive(Default)]
pub struct Counts {
    rounds: u32,
    demands: u64,
    bytes_before_pause: u64,
    pause_bytes: u64,
}

fn milliseconds(from: Option<SystemTime>, to: Option<SystemTime>) -> u64 {
    let span = from
        .zip(to)
        .and_then(|(from, to)| to.duration_since(from).ok());
    span.unwrap_or_default().as_millis() as u64
}

impl Migration<'_> {
    pub(super) fn attempt(&self, mut link: Link, counts: &mut Counts) -> Result<Option<Report>> {
        let (session, run) = (self.journal.session()?, Run(&self.journal));
        if session.state()? == state::OPENED {
            self.attest(&session, &mut link)?;
        }
        if !self.journal.has("accepted") {
            self.offer(&session, &mut link)?;
            if self.task.options.only_check {
                return Ok(None);
            }
            self.journal.note("accepted", &())?;
        }
        let enclaves = session.members()?;
        if let Some(spill) = &self.spill {
            spill.place(&enclaves, &|| self.go_on())?;
        }
        let streams = (0..self.task.options.streams).map(|_| self.route.connect());
        let mut streams: Vec<Link> = streams.collect::<Result<_>>()?;

        if !run.has_begun() {
            self.pre_copy(&enclaves, &mut streams, counts)?;
            self.go_on()?;
            self.step("pausing");
            counts.bytes_before_pause = self.route.bytes_sent.load(Relaxed);
            run.dump(&self.here.criu, self.task.root, self.task.tcp())?;
        }
        if session.state()? != state::COMMITTED {
            self.hand_over(&session, &enclaves, &mut link, &mut streams)?;
        }
        if !self.journal.has("started") {
            self.commit(&session, &mut link)?;
            counts.pause_bytes = self.route.bytes_sent.load(Relaxed) - counts.bytes_before_pause;
        }
        // Ending the processes takes longer for a larger enclave, so it comes after the pause.
        std::thread::scope(|scope| {
            scope.spawn(|| self.end_processes());
            if self.journal.has("arrived") {
                return Ok(());
            }
            let sent = |pages| {
                self.count(pages);
                Ok(())
            };
            counts.demands += Sender::new(&enclaves, &sent)?
                .spilling(self.spill.as_ref())
                .complete(&mut link, &mut streams)?;
            self.journal.note("arrived", &())
        })?;
        drop(streams);
        link.tell(&Request::Finish, &[])?;
        self.report(&enclaves, counts).map(Some)
    }

    fn count(&self, pages: u64) {
        if pages == 0 {
            return;
        }
        (self.here.show)(Event::Sent(
            self.pages_sent.fetch_add(pages, Relaxed) + pages,
        ));
    }

    fn count_and_go_on(&self, pages: u64) -> Result<()> {
        self.count(pages);
        self.go_on()
    }

    fn attest(&self, session: &Session, link: &mut Link) -> Result<()> {
        let handshake = Handshake {
            session,
            hello: &self.journal.record()?.hello,
            credentials: &self.here.credentials,
            certificates: self.task.options.certificates.as_deref(),
            key_service: self.task.options.key_service.as_deref(),
            show: &|text| self.step(text),
        };
        match handshake.run(link)? {
            true => self.journal.note(SAME_ROOTS, &()),
            false => Ok(()),
        }
    }

    fn offer(&self, session: &Session, link: &mut Link) -> Result<()> {
        self.go_on()?;
        self.step("checking");
        let mut survey = Survey::of(self.task.root)?;
        survey.needs.network = self.task.network(&survey)?;
        survey.needs.network.check_source(link.ends()?)?;
        if !self.journal.has(SAME_ROOTS) {
            let only_check = self.task.options.only_check;
            link.tell(&Request::TakeRoots { only_check }, &session.give_roots()?)?;
        }
        for enclave in survey.enclaves.values() {
            link.tell(&Request::Adopt, &session.offer(enclave)?)?;
        }
        if let Some(spill) = &self.spill {
            let most = spill.arrange(survey.enclaves.len(), |order| {
                Ok(link.ask(&Request::Spill(order), &[])?.0)
            })?;
            survey.needs.pages = survey.needs.pages.min(most);
        }
        Criu::processor("dump", &self.journal.folder)?;
        let processor = fs::read(self.journal.folder.join(PROCESSOR))?;
        link.tell(&Request::Check(survey.needs), &processor)
    }

    fn pre_copy(
        &self,
        enclaves: &[Enclave],
        streams: &mut [Link],
        counts: &mut Counts,
    ) -> Result<()> {
        let options = &self.task.options;
        let sent = |pages| self.count_and_go_on(pages);
        let sender = Sender::new(enclaves, &sent)?.spilling(self.spill.as_ref());
        let mut before = u64::MAX;
        while matches!(options.mode, Mode::PreCopy | Mode::Hybrid)
            && counts.rounds < options.max_rounds
        {
            self.step(&format!("copying, round {}", counts.rounds + 1));
            let began = Instant::now();
            let changed = sender.send_changed(streams)?;
            counts.rounds += 1;
            // Hybrid leaves the rest to post-copy once a round no longer halves it.
            let is_stuck = options.mode == Mode::Hybrid && changed > before / 2;
            if began.elapsed() <= options.pause_target || changed == 0 || is_stuck {
                break;
            }
            before = changed;
        }
        Ok(())
    }

    fn await_dump(&self) -> Result<()> {
        let name_devices = |error: anyhow::Error| {
            let survey = Survey::of(self.task.root).unwrap_or_default();
            let names: Vec<_> = survey
                .devices
                .iter()
                .map(|it| it.to_string_lossy())
                .collect();
            match names.is_empty() {
                true => error,
                false => error.context(format!(
                    "the program uses {}, and most devices cannot move",
                    names.join(" and ")
                )),
            }
        };
        while !Run(&self.journal).is_held().map_err(name_devices)? {}
        Ok(())
    }

    /// From the dump to the destination's word that it is ready.
    fn hand_over(
        &self,
        session: &Session,
        enclaves: &[Enclave],
        link: &mut Link,
        streams: &mut [Link],
    ) -> Result<()> {
        let run = Run(&self.journal);
        self.await_dump()?;
        link.tell(&Request::Prepare, &session.step(Step::Freeze, &[])?)?;
        if !self.journal.has("sent") {
            let folder = run.images()?;
            let survey = Survey::of(self.task.root)?;
            self.journal.note("ties", &self.task.network(&survey)?)?;
            layout::write(&folder, &survey, enclaves)?;
            images::send(&folder, link, || self.go_on())?;
            self.journal.note("sent", &())?;
        }
        if matches!(self.task.options.mode, Mode::StopCopy | Mode::PreCopy) {
            let sent = |pages| self.count_and_go_on(pages);
            Sender::new(enclaves, &sent)?
                .spilling(self.spill.as_ref())
                .send_missing(streams, false)?;
        }
        self.step("restoring");
        let request = Request::Restore(self.journal.recall("ties")?.unwrap_or_default());
        let ready = loop {
            self.go_on()?;
            if let (true, token) = link.ask(&request, &[])? {
                break token;
            }
        };
        // Had CRIU ended, the processes would have run on, and their images be out of date.
        ensure!(
            run.is_held().unwrap_or(false),
            "CRIU no longer holds the processes"
        );
        self.go_on()?;
        self.journal.note("ready", &ready)
    }

    fn commit(&self, session: &Session, link: &mut Link) -> Result<()> {
        let ready: Option<Vec<u8>> = self.journal.recall("ready")?;
        let go = session.step(
            Step::Commit,
            &ready.context("the journal has lost a token")?,
        )?;
        self.step("committed");
        self.leave_network();
        let answer = link.ask(&Request::Start, &go);
        let (started, _): (Started, _) = answer.inspect_err(|_| self.end_processes())?;
        self.journal.note("resumed", &SystemTime::now())?;
        self.journal.note("started", &started)?;
        self.step("running on the destination");
        Ok(())
    }

    fn report(&self, enclaves: &[Enclave], counts: &Counts) -> Result<Report> {
        let run = Run(&self.journal);
        let started: Option<Started> = self.journal.recall("started")?;
        let started = started.context("the journal is incomplete")?;
        let network: Option<Network> = self.journal.recall("ties")?;
        let pages = enclaves.iter().map(|enclave| Ok(enclave.info()?.pages));
        Ok(Report {
            mode: self.task.options.mode,
            pid: started.pid,
            enclaves: enclaves.len(),
            enclave_bytes: pages.sum::<Result<u64>>()? * PAGE,
            pause_ms: milliseconds(run.time_of("began"), self.journal.recall("resumed")?),
            criu_ms: milliseconds(run.time_of("began"), run.time_of("held")) + started.restore_ms,
            total_ms: milliseconds(Some(self.task.began), Some(SystemTime::now())),
            bytes_sent: self.route.bytes_sent.load(Relaxed),
            pause_bytes: counts.pause_bytes,
            criu_bytes: images::size(&run.images()?)?,
            pages_sent: self.pages_sent.load(Relaxed),
            rounds: counts.rounds,
            demands: counts.demands,
            connections: network.unwrap_or_default().connections(),
            spilled_pages: self.spill.as_ref().map(|spill| spill.pages.load(Relaxed)),
        })
    }
}
