//! The command line.

use clap::{
    Arg, ArgAction, CommandFactory, FromArgMatches, builder::BoolishValueParser, error::ErrorKind,
};

const VERSION: &str = concat!(
    env!("CARGO_PKG_VERSION"),
    " (",
    env!("FARNODE_BUILD_COMMIT"),
    ")"
);

/// Virtual Kubernetes nodes: compute outside a cluster appears inside it as nodes
#[derive(clap::Parser)]
#[command(name = "farnode", version = VERSION, propagate_version = true)]
#[allow(
    clippy::large_enum_variant,
    reason = "there is one, for the life of the process"
)]
pub enum Command {
    /// Run a local cluster with a node whose pods are processes on this machine
    Dev(farnode_dev::Args),
    /// Share one watch of the API server between the other services
    InformerCache(farnode_informer_cache::Args),
    /// Keep a Node and a Lease for every node that the providers offer
    NodeController(farnode_node_controller::Args),
    /// Take pods to the providers, and their status back
    Sync(farnode_sync::Args),
    /// Serve taints, cordons and drains for any node, and place DaemonSets
    Taint(farnode_taint::Args),
    /// List, taint, cordon and drain nodes, through the taint service
    Nodes(crate::nodes::Args),
    /// Show why a node or a pod is not working
    Status(crate::status::Args),
    /// Drain and remove our nodes, and undo our changes to the cluster. Run it before the services are stopped
    Uninstall(crate::uninstall::Args),
    /// Print the completions for a shell, as in: source <(farnode completions bash)
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Check a provider against the contract, with no cluster
    Conformance(farnode_conformance::Args),
    /// Run one of the built-in providers
    #[command(subcommand)]
    Provider(Provider),
    #[command(name = farnode_provider_process::supervisor::SUBCOMMAND, hide = true)]
    Supervisor(farnode_provider_process::supervisor::Args),
    #[command(name = farnode_provider_process::init::SUBCOMMAND, hide = true)]
    Init,
    #[command(name = farnode_dev::janitor::SUBCOMMAND, hide = true)]
    Janitor,
}

#[derive(clap::Subcommand)]
pub enum Provider {
    /// One node, whose containers are processes on this machine
    Process(farnode_provider_process::Args),
    /// A second Kubernetes cluster, as one node or several
    Cluster(farnode_provider_cluster::Args),
    /// Any number of nodes, whose pods only pretend to run
    Sim(farnode_provider_sim::Args),
}

/// Parses the process's arguments, or exits with one line that says what is wrong with them.
pub fn parse() -> Command {
    let parsed = with_variables(Command::command())
        .try_get_matches()
        .and_then(|matches| Command::from_arg_matches(&matches));
    parsed.unwrap_or_else(|error| {
        if !error.use_stderr()
            || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand
        {
            error.exit();
        }
        let text = error.render().to_string();
        let paragraphs = text
            .split("\n\n")
            .take_while(|part| !part.starts_with("Usage:") && !part.starts_with("For more"));
        let paragraphs: Vec<_> = paragraphs
            .map(|part| part.split_whitespace().collect::<Vec<_>>().join(" "))
            .collect();
        eprintln!("{}", farnode_server::text::one_line(&paragraphs.join("; ")));
        std::process::exit(error.exit_code())
    })
}

pub fn completions(shell: clap_complete::Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(
        shell,
        &mut with_variables(Command::command()),
        "farnode",
        &mut script,
    );
    String::from_utf8_lossy(&script).into_owned()
}

/// Gives each flag its `FARNODE_*` variable, and lets each switch be written `--switch=false` too.
fn with_variables(command: clap::Command) -> clap::Command {
    let name = command.get_name().to_owned();
    let has_positionals = command.get_positionals().next().is_some();
    let with_variable = |arg: Arg| match arg.get_long() {
        // Joining a cluster lets its users run commands here, so it never happens through the environment.
        Some("kubeconfig") if name == "dev" => arg,
        Some(long) => {
            let variable = format!("FARNODE_{}", long.to_uppercase().replace('-', "_"));
            as_switch(arg, has_positionals)
                .env(variable)
                .hide_env_values(true)
        }
        None => arg,
    };
    command
        .mut_args(with_variable)
        .mut_subcommands(with_variables)
}

/// A `bool` flag is false unless it has a default of its own. Its value needs the `=` only where a word after it
/// could be something else.
fn as_switch(arg: Arg, has_positionals: bool) -> Arg {
    if !matches!(arg.get_action(), ArgAction::SetTrue) {
        return arg;
    }
    let arg = if arg.get_default_values().is_empty() {
        arg.default_value("false").hide_default_value(true)
    } else {
        arg
    };
    let arg = arg
        .action(ArgAction::Set)
        .value_parser(BoolishValueParser::new())
        .value_name("BOOL")
        .hide_possible_values(true);
    arg.num_args(0..=1)
        .require_equals(has_positionals)
        .default_missing_value("true")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flags(command: &clap::Command) -> Vec<(String, Option<String>)> {
        let own = command.get_arguments().filter_map(|arg| {
            let variable = arg
                .get_env()
                .map(|name| name.to_string_lossy().into_owned());
            Some((
                format!("{} --{}", command.get_name(), arg.get_long()?),
                variable,
            ))
        });
        own.chain(command.get_subcommands().flat_map(flags))
            .collect()
    }

    #[test]
    fn every_flag_but_one_has_a_variable_that_no_service_link_sets() {
        let command = with_variables(Command::command());
        let flags = flags(&command);
        let without: Vec<_> = flags
            .iter()
            .filter(|(_, variable)| variable.is_none())
            .map(|(flag, _)| flag)
            .collect();
        assert_eq!(without, ["dev --kubeconfig"]);
        assert!(flags.iter().all(|(flag, _)| !flag.ends_with("-port")));
        command.debug_assert();
    }
}
