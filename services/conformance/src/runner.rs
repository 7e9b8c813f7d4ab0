//! Runs the checks in their order, and prints each finding as it comes.

use std::rc::Rc;

use farnode_server::text::say;
use futures::{StreamExt, stream};
use tokio::time::Instant;

use crate::{
    caller::CheckCaller,
    check::{Check, CheckKind, Need},
    provider::ProviderUnderTest,
    report::{CheckOutcome, Finding},
    verdict::{CheckExit, CheckResult},
};

pub async fn run_all(
    provider: &Rc<ProviderUnderTest>,
    checks: Vec<&'static Check>,
) -> Vec<Finding> {
    let mut gates = Vec::new();
    let mut ordinary = Vec::new();
    let mut restarts = Vec::new();
    for check in checks {
        if check.kind == CheckKind::Gate {
            gates.push(check);
        } else if check.needs.contains(&Need::Restart) {
            restarts.push(check);
        } else {
            ordinary.push(check);
        }
    }

    // A provider that starts no pod should fail once, and not after fifty timeouts.
    let mut findings = run_group(provider, gates, 1).await;
    if findings.iter().any(Finding::failed) {
        provider.starts_pods.set(false);
    }

    findings.extend(run_group(provider, ordinary, provider.args.parallel.into()).await);
    // A restart cuts every connection, so these come last and one at a time.
    findings.extend(run_group(provider, restarts, 1).await);
    findings
}

async fn run_group(
    provider: &Rc<ProviderUnderTest>,
    checks: Vec<&'static Check>,
    at_once: usize,
) -> Vec<Finding> {
    stream::iter(checks)
        .map(|check| run_one(provider, check))
        .buffer_unordered(at_once)
        .inspect(|finding| say(finding))
        .collect()
        .await
}

async fn run_one(provider: &Rc<ProviderUnderTest>, check: &'static Check) -> Finding {
    let began = Instant::now();
    let caller = CheckCaller::new(provider.clone(), check.name());
    let outcome = match attempt(&caller, check).await {
        Ok(()) => CheckOutcome::Passed,
        Err(CheckExit::Skip(reason)) => CheckOutcome::Skipped(reason),
        Err(CheckExit::Violation(got)) => CheckOutcome::Violated {
            sent: caller.transcript(),
            got,
        },
    };
    let took = began.elapsed();

    caller.clean_up().await;
    Finding {
        check,
        outcome,
        took,
    }
}

async fn attempt(caller: &CheckCaller, check: &Check) -> CheckResult {
    for need in check.needs {
        need.verify(&caller.provider).map_err(CheckExit::Skip)?;
    }
    caller.connect().await?;
    (check.run)(caller).await
}
