//! `farnode nodes list`

use farnode_proto::{
    taint::{DrainPhase, Node, NodeTaint},
    time::to_timestamp,
};
use farnode_server::text::say;
use serde_json::{Value, json};

use crate::output::table;

#[derive(clap::Args)]
pub struct Args {
    /// The form of the list
    #[arg(long, short, value_enum, ignore_case = true, default_value_t = Format::Table)]
    output: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Table,
    Json,
}

impl Args {
    pub fn print(&self, nodes: &[Node]) {
        match self.output {
            Format::Json => say(format_args!(
                "{:#}",
                nodes.iter().map(as_json).collect::<Value>()
            )),
            Format::Table => say(table(
                ["NAME", "INSTANCE ID", "STATUS", "DRAIN", "TAINTS"],
                nodes.iter().map(as_row),
            )),
        }
    }
}

fn drain(node: &Node) -> Option<String> {
    Some(node.drain_phase())
        .filter(|phase| *phase != DrainPhase::Unspecified)
        .map(|phase| format!("{phase:?}"))
}

fn as_json(node: &Node) -> Value {
    let taint = |NodeTaint {
                     key,
                     value,
                     effect,
                     time_added,
                 }: &NodeTaint| {
        let mut taint = json!({"key": key, "value": value, "effect": effect});
        to_timestamp(*time_added)
            .into_iter()
            .for_each(|added| taint["timeAdded"] = json!(added.to_string()));
        taint
    };
    json!({
        "name": node.name,
        "instanceId": node.instance_id,
        "unschedulable": node.unschedulable,
        "ready": node.ready,
        "taints": node.taints.iter().map(taint).collect::<Value>(),
        "drain": drain(node),
    })
}

fn as_row(node: &Node) -> [String; 5] {
    let status = format!(
        "{}{}",
        if node.ready { "Ready" } else { "NotReady" },
        if node.unschedulable {
            ",SchedulingDisabled"
        } else {
            ""
        }
    );
    let taint = |NodeTaint {
                     key, value, effect, ..
                 }: &NodeTaint| {
        format!(
            "{key}{}{value}:{effect}",
            if value.is_empty() { "" } else { "=" }
        )
    };
    let taints = node.taints.iter().map(taint).collect::<Vec<_>>().join(",");
    [
        node.name.clone(),
        node.instance_id.clone(),
        status,
        drain(node).unwrap_or_default(),
        taints,
    ]
    .map(|cell| {
        if cell.is_empty() {
            "<none>".to_owned()
        } else {
            farnode_server::text::one_line(&cell)
        }
    })
}
