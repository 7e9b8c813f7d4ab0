//! `farnode nodes drain`

use std::{collections::HashSet, time::Duration};

use farnode_clients::within;
use farnode_proto::{
    taint::{CancelDrainRequest, DrainPhase, DrainRequest, DrainResponse},
    time,
};
use farnode_server::{
    Address, flags,
    text::{one_line, say},
};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use jiff::Timestamp;
use tokio::time::{Instant, sleep};
use tonic::{Code, Status};

use super::{Client, DEADLINE, Target, connect};

/// How long a service that has gone away is waited for.
const RECONNECT_PATIENCE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
#[command(
    after_help = "The drain goes on if this command is interrupted. Run it again to follow it, or with --cancel to stop it."
)]
pub struct Args {
    #[command(flatten)]
    target: Target,

    /// Fail after this long, and name each pod that is left [default: never]
    #[arg(long, value_name = "DURATION", value_parser = flags::duration)]
    timeout: Option<Duration>,

    /// When the machine will go regardless: a duration or an RFC 3339 time. Skips the queue, implies the next
    /// three flags, and shortens grace periods to fit
    #[arg(long, value_name = "WHEN", value_parser = |text: &str| flags::moment(text, Timestamp::now()))]
    deadline: Option<Timestamp>,

    /// Also evict pods that no controller would replace
    #[arg(long)]
    force: bool,

    /// Also evict pods with emptyDir volumes, whose data is lost
    #[arg(long)]
    delete_emptydir_data: bool,

    /// Evict a replica even while its workload is short of another
    #[arg(long)]
    ignore_replicas: bool,

    /// Near the deadline, delete pods that a disruption budget still blocks
    #[arg(long)]
    delete_blocked: bool,

    /// Accepted for kubectl's sake: DaemonSets' pods are always skipped
    #[arg(long)]
    ignore_daemonsets: bool,

    /// Why, for the Node's annotation and its Events
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,

    /// Change nothing, and list what would happen to each pod
    #[arg(long)]
    dry_run: bool,

    /// Stop the node's drain, and undo its taint and its cordon
    #[arg(long)]
    cancel: bool,
}

pub async fn run(server: &Address, mut client: Client, args: Args) -> Result<(), Status> {
    let node = args.target.node;
    if args.cancel {
        if args.dry_run {
            return Err(Status::invalid_argument("--cancel has no dry run"));
        }
        let answer = within(DEADLINE, CancelDrainRequest { node }, |request| {
            client.cancel_drain(request)
        })
        .await?;
        let outcome = if answer.changed {
            "drain cancelled"
        } else {
            "has no drain"
        };
        say(format_args!(
            "node/{} {outcome}",
            one_line(&answer.node.unwrap_or_default().name)
        ));
        return Ok(());
    }
    let mut request = DrainRequest {
        node,
        reason: args.reason.unwrap_or_default(),
        timeout: args.timeout.map(time::from_duration),
        deadline: args.deadline.map(time::from_timestamp),
        force: args.force,
        delete_emptydir_data: args.delete_emptydir_data,
        ignore_replicas: args.ignore_replicas,
        delete_blocked: args.delete_blocked,
        dry_run: args.dry_run,
        follow_only: false,
    };
    let (mut display, mut client, mut heard_at) = (Display::new(), Ok(client), Instant::now());
    loop {
        let followed = async {
            let mut progress = client?.drain(request.clone()).await?.into_inner();
            let ended = loop {
                match progress.message().await {
                    Ok(Some(response)) => {
                        // From here on, a new connection must not start the drain over.
                        (request.follow_only, request.node) =
                            (!request.dry_run, response.node.clone());
                        display.show(&response);
                    }
                    ended => break ended.map(drop),
                }
            };
            heard_at = Instant::now();
            ended
        };
        let Err(status) = followed.await else {
            return Ok(());
        };
        let cut_off = matches!(
            status.code(),
            Code::Unavailable | Code::Unknown | Code::Internal | Code::Cancelled
        );
        if !(cut_off && request.follow_only) {
            // The pods have been listed, each on its line.
            return Err(display.failure.take().map_or(status, Status::unknown));
        }
        if heard_at.elapsed() > RECONNECT_PATIENCE {
            return Err(Status::unavailable(format!(
                "{}; the drain goes on when the service is back",
                status.message()
            )));
        }
        sleep(Duration::from_millis(500)).await;
        client = connect(server).await;
    }
}

/// A bar on a terminal, and lines elsewhere.
struct Display {
    bar: ProgressBar,
    /// The lines of the last response, which are not said again.
    said: HashSet<String>,
    failure: Option<String>,
}

impl Display {
    fn new() -> Self {
        let style = ProgressStyle::with_template("{prefix} [{bar:30}] {pos}/{len} {wide_msg}");
        let bar = ProgressBar::with_draw_target(Some(0), ProgressDrawTarget::stdout());
        Self {
            bar: bar.with_style(
                style
                    .unwrap_or_else(|_| ProgressStyle::default_bar())
                    .progress_chars("=> "),
            ),
            said: HashSet::new(),
            failure: None,
        }
    }

    fn show(&mut self, response: &DrainResponse) {
        let headline = one_line(&format!("node/{} {}", response.node, response.message));
        let pods: Vec<_> = response
            .pods
            .iter()
            .map(|pod| one_line(&format!("{}/{}: {}", pod.namespace, pod.name, pod.state)))
            .collect();
        let running = matches!(response.phase(), DrainPhase::Queued | DrainPhase::Draining);
        if running && !self.bar.is_hidden() {
            self.bar.set_prefix(one_line(&response.node));
            self.bar
                .set_length(u64::from(response.gone) + u64::from(response.left));
            self.bar.set_position(response.gone.into());
            return self.bar.set_message(
                pods.first()
                    .cloned()
                    .unwrap_or_else(|| one_line(&response.message)),
            );
        }
        self.bar.finish_and_clear();
        if response.phase() == DrainPhase::Failed {
            let unnamed = (response.left as usize)
                .checked_sub(pods.len())
                .filter(|more| *more > 0);
            pods.into_iter()
                .chain(unnamed.map(|more| format!("and {more} more")))
                .for_each(|line| eprintln!("  {line}"));
            self.failure = Some(headline);
            return;
        }
        let lines: Vec<_> = (!response.message.is_empty())
            .then_some(headline)
            .into_iter()
            .chain(pods.iter().map(|pod| format!("  {pod}")))
            .collect();
        lines
            .iter()
            .filter(|line| !self.said.contains(*line))
            .for_each(say);
        self.said = lines.into_iter().collect();
    }
}

impl Drop for Display {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
