//! `farnode nodes taint`, `untaint`, `cordon` and `uncordon`: each is one call.

use farnode_clients::call_with_deadline;
use farnode_proto::taint::{CordonRequest, Node, TaintRequest, UncordonRequest, UntaintRequest};
use farnode_rules::taints::TaintError;
use farnode_server::text::{one_line, say};
use tonic::Status;

use super::client::{DEADLINE, TaintClient};

pub async fn taint(mut client: TaintClient, node: String, taint: &str) -> Result<(), Status> {
    if !taint.contains(':') {
        return Err(Status::invalid_argument(TaintError::Syntax.to_string()));
    }
    let [key, value, effect] = split_taint(taint);

    let request = TaintRequest {
        node,
        key,
        value,
        effect,
    };
    let answer = call_with_deadline(DEADLINE, request, |request| client.taint(request)).await?;
    say_outcome(answer.node, answer.changed, "tainted");
    Ok(())
}

pub async fn untaint(mut client: TaintClient, node: String, taint: &str) -> Result<(), Status> {
    // kubectl removes a taint that ends with a dash, so its users will write one.
    let [key, _value, effect] = split_taint(taint.trim().trim_end_matches('-'));

    let request = UntaintRequest { node, key, effect };
    let answer = call_with_deadline(DEADLINE, request, |request| client.untaint(request)).await?;
    say_outcome(answer.node, answer.changed, "untainted");
    Ok(())
}

pub async fn cordon(mut client: TaintClient, node: String) -> Result<(), Status> {
    let request = CordonRequest { node };
    let answer = call_with_deadline(DEADLINE, request, |request| client.cordon(request)).await?;
    say_outcome(answer.node, answer.changed, "cordoned");
    Ok(())
}

pub async fn uncordon(mut client: TaintClient, node: String) -> Result<(), Status> {
    let request = UncordonRequest { node };
    let answer = call_with_deadline(DEADLINE, request, |request| client.uncordon(request)).await?;
    say_outcome(answer.node, answer.changed, "uncordoned");
    Ok(())
}

/// Splits `KEY[=VALUE][:EFFECT]`. A missing part is empty, and the service validates all three.
fn split_taint(taint: &str) -> [String; 3] {
    let (pair, effect) = taint.rsplit_once(':').unwrap_or((taint, ""));
    let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
    [key, value, effect].map(str::to_owned)
}

/// Prints `node/NAME cordoned` or `node/NAME already cordoned`, as kubectl does.
fn say_outcome(node: Option<Node>, changed: bool, state: &str) {
    let name = one_line(&node.unwrap_or_default().name);
    let already = if changed { "" } else { "already " };
    say(format_args!("node/{name} {already}{state}"));
}
