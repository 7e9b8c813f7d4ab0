//! The checks. Each is a function, with the rule that it holds the provider to.

/// A [`Check`] that is named after its function.
macro_rules! check {
    ($run:ident, $needs:expr, $rule:literal) => {
        Check {
            function: stringify!($run),
            needs: &$needs,
            rule: $rule,
            run: |probe| Box::pin($run(probe)),
        }
    };
}

mod apply;
mod features;
mod logs;
mod nodes;
mod objects;
mod restart;
mod sessions;
mod stop;

use farnode_proto::provider::Capability;
use futures::future::LocalBoxFuture;

use crate::{
    probe::{Probe, Verdict},
    target::Target,
};

pub struct Check {
    function: &'static str,
    pub needs: &'static [Need],
    pub rule: &'static str,
    pub run: fn(&Probe) -> LocalBoxFuture<'_, Verdict>,
}

impl Check {
    pub fn name(&self) -> String {
        self.function.replace('_', "-")
    }
}

/// When a check applies.
#[derive(PartialEq)]
pub enum Need {
    Has(Capability),
    Lacks(Capability),
    /// Pods start.
    Running,
    /// Their commands really run.
    Commands,
    /// So do scripts.
    Shell,
    Restart,
    /// Not a need: [`Need::Running`] depends on this check.
    Gate,
    /// Not a need: the contract says "should", so breaking the rule is a warning.
    Advice,
}

impl Need {
    /// Why a check with this need is skipped, if it is.
    pub fn unmet(&self, target: &Target) -> Option<String> {
        let (pods, can) = (&target.args.pods, |capability| target.info.can(capability));
        let unless = |holds: bool, reason: &str| (!holds).then(|| reason.to_owned());
        match self {
            Self::Has(capability) => unless(
                can(*capability),
                &format!("{} is not declared", capability.label()),
            ),
            Self::Lacks(capability) => unless(
                !can(*capability),
                &format!("{} is declared", capability.label()),
            ),
            Self::Running => Self::Has(Capability::Pods)
                .unmet(target)
                .or(unless(target.starts_pods.get(), "no pod starts")),
            Self::Commands => Self::Running
                .unmet(target)
                .or(unless(!pods.simulated, "commands are simulated")),
            Self::Shell => Self::Commands
                .unmet(target)
                .or(unless(!pods.shell.0.is_empty(), "there is no --shell")),
            Self::Restart => unless(
                target.args.restart_command.is_some(),
                "there is no --restart-command",
            ),
            Self::Gate | Self::Advice => None,
        }
    }
}

/// The checks that `--only` names, or a name that matches none.
pub fn select(only: &[String]) -> Result<Vec<&'static Check>, String> {
    let groups = [
        nodes::ALL,
        apply::ALL,
        stop::ALL,
        features::ALL,
        logs::ALL,
        sessions::ALL,
        objects::ALL,
        restart::ALL,
    ];
    let all = || groups.into_iter().flatten();
    let matches = |check: &Check, pattern: &String| {
        let (name, pattern) = (
            check.name(),
            pattern.trim().to_lowercase().replace('_', "-"),
        );
        pattern
            .strip_suffix('*')
            .map_or(name == pattern, |prefix| name.starts_with(prefix))
    };
    match only
        .iter()
        .find(|pattern| !all().any(|check| matches(check, pattern)))
    {
        Some(unknown) => Err(unknown.clone()),
        None => Ok(all()
            .filter(|check| only.is_empty() || only.iter().any(|name| matches(check, name)))
            .collect()),
    }
}
