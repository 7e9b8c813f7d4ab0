//! `farnode conformance`: checks a provider against the contract in the `.proto` comments, with no cluster.

mod checks;
mod flags;
mod probe;
mod report;
mod sample;
mod target;
mod watcher;

use std::{io, path::PathBuf, rc::Rc};

use farnode_server::{
    Address, AddressError,
    text::{self, say},
};
pub use flags::Args;
use futures::{StreamExt, stream};
use tokio::time::Instant;

use crate::{
    checks::{Check, Need},
    probe::{Probe, Stop},
    report::{Finding, Outcome},
    target::Target,
};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Address(#[from] AddressError),
    #[error(transparent)]
    Tls(#[from] farnode_server::tls::Error),
    #[error("no check is named {0:?}; see --list")]
    NoSuchCheck(String),
    #[error("GetInfo failed at {0}: {1}")]
    Unreachable(Address, String),
    #[error("cannot write {}", .0.display())]
    Junit(PathBuf, #[source] io::Error),
    #[error("cannot catch signals")]
    Signals(#[source] io::Error),
    #[error("interrupted")]
    Interrupted,
    #[error("could not remove {0}")]
    Leftovers(String),
    #[error("{0} of the checks failed")]
    Failed(usize),
}

pub async fn run(args: Args) -> Result<(), Error> {
    let chosen = checks::select(&args.only).map_err(Error::NoSuchCheck)?;
    let Some(address) = args.address.clone().filter(|_| !args.list) else {
        chosen
            .iter()
            .for_each(|check| say(format_args!("{:28} {}", check.name(), check.rule)));
        return Ok(());
    };
    address.check_private(args.insecure || args.tls.is_on())?;
    args.tls.install()?;
    let junit = args.junit.clone();
    let write_junit = |xml: &str| {
        junit.iter().try_for_each(|file| {
            std::fs::write(file, xml).map_err(|error| Error::Junit(file.clone(), error))
        })
    };
    // A bad path shows now, and an earlier run's results cannot pass for this one's.
    write_junit("")?;

    let began = Instant::now();
    let target = Target::meet(address.clone(), args).await;
    let target =
        Rc::new(target.map_err(|status| Error::Unreachable(address, text::status(&status)))?);
    let interrupt = farnode_server::shutdown_signal().map_err(Error::Signals)?;
    say(target.introduction());
    let findings = tokio::select! {
        findings = run_all(&target, chosen) => Some(findings),
        () = interrupt => None,
    };
    let leftovers = target.clean_up().await;
    let findings = findings.ok_or(Error::Interrupted)?;
    say(report::summary(&findings, began.elapsed()));
    write_junit(&report::junit(&target.info.name, &findings))?;
    match findings.iter().filter(|finding| finding.failed()).count() {
        _ if !leftovers.is_empty() => Err(Error::Leftovers(leftovers.join(", "))),
        0 => Ok(()),
        failed => Err(Error::Failed(failed)),
    }
}

/// First whether a pod starts at all, so that a provider that starts none fails once, not after fifty timeouts.
/// Restarts come last and alone, since they cut every connection.
async fn run_all(target: &Rc<Target>, chosen: Vec<&'static Check>) -> Vec<Finding> {
    let (gate, rest): (Vec<_>, Vec<_>) = chosen
        .into_iter()
        .partition(|check| check.needs.contains(&Need::Gate));
    let (restarts, rest): (Vec<_>, Vec<_>) = rest
        .into_iter()
        .partition(|check| check.needs.contains(&Need::Restart));
    let mut findings = Vec::new();
    for (checks, at_once) in [
        (gate, 1),
        (rest, target.args.parallel.into()),
        (restarts, 1),
    ] {
        let mut running = stream::iter(checks)
            .map(|check| run_one(target, check))
            .buffer_unordered(at_once);
        while let Some(finding) = running.next().await {
            if finding.failed() && finding.check.needs.contains(&Need::Gate) {
                target.starts_pods.set(false);
            }
            say(&finding);
            findings.push(finding);
        }
    }
    findings
}

async fn run_one(target: &Rc<Target>, check: &'static Check) -> Finding {
    let (began, probe) = (Instant::now(), Probe::new(target.clone(), check.name()));
    let verdict = match check.needs.iter().find_map(|need| need.unmet(target)) {
        Some(reason) => Err(Stop::Skip(reason)),
        None => async { probe.connect().await.map(|()| (check.run)(&probe))?.await }.await,
    };
    let outcome = match verdict {
        Ok(()) => Outcome::Passed,
        Err(Stop::Skip(reason)) => Outcome::Skipped(reason),
        Err(Stop::Got(got)) => Outcome::Broken {
            sent: probe.transcript(),
            got,
        },
    };
    let took = began.elapsed();
    probe.tidy().await;
    Finding {
        check,
        outcome,
        took,
    }
}
