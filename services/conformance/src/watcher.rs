//! Reads a provider's watch, and holds it to the rules of every watch as it goes.

use std::{collections::HashMap, time::Duration};

use farnode_clients::provider::Page;
use farnode_proto::provider::{
    ContainerStatus, Node, ObjectStatus, Pod, PodStatus, WatchPodsResponse, container_status::State,
};
use farnode_server::flags;
use tokio::time::{Instant, timeout_at};
use tonic::Streaming;

use crate::{
    Args,
    probe::{Stop, Verdict, require},
    sample::MAIN,
};

/// How long a state has to last for "nothing happens" to count as true.
pub const QUIET: Duration = Duration::from_millis(1500);

/// An item as a failure shows it.
pub trait Shown: Clone {
    fn show(&self) -> String;
}

impl Shown for Node {
    fn show(&self) -> String {
        format!("node {:?}", self.name)
    }
}

impl Shown for ObjectStatus {
    fn show(&self) -> String {
        format!("{} with digest {:?}", self.key, self.digest)
    }
}

impl Shown for PodStatus {
    fn show(&self) -> String {
        let container = |container: &ContainerStatus| {
            let state = match &container.state {
                None => "not created".to_owned(),
                Some(State::Waiting(why)) => format!("waiting ({} {})", why.reason, why.message),
                Some(State::Running(run)) => {
                    let since = run
                        .started_at
                        .map(|time| format!(" since {time}"))
                        .unwrap_or_default();
                    format!(
                        "running{since}{}",
                        if run.unready || run.starting {
                            ", unready"
                        } else {
                            ""
                        }
                    )
                }
                Some(State::Terminated(end)) => {
                    format!(
                        "exited with {} ({} {})",
                        end.exit_code, end.reason, end.message
                    )
                }
            };
            format!(
                "{} {state}, {} restarts",
                container.name, container.restart_count
            )
        };
        let containers: Vec<_> = self.containers.iter().map(container).collect();
        let (
            revision,
            Self {
                stopped,
                reason,
                message,
                ..
            },
        ) = (self.revision.clone().unwrap_or_default(), self);
        let why = if reason.is_empty() {
            String::new()
        } else {
            format!(" ({reason}: {message})")
        };
        format!(
            "revision={} digest={:?} stopped={stopped}{why} [{}]",
            revision.number,
            revision.digest,
            containers.join("; ")
        )
    }
}

pub struct Watcher<P: Page> {
    stream: Streaming<P>,
    pub items: HashMap<String, P::Item>,
    markers: u32,
    timeout: Duration,
    start_timeout: Duration,
}

impl<P: Page<Item: Shown>> Watcher<P> {
    pub async fn after_snapshot(stream: Streaming<P>, args: &Args) -> Verdict<Self> {
        let (timeout, start_timeout) = (args.timeout, args.start_timeout);
        let mut watcher = Self {
            stream,
            items: HashMap::new(),
            markers: 0,
            timeout,
            start_timeout,
        };
        let deadline = Instant::now() + timeout;
        while watcher.markers == 0 {
            let more = watcher.read(deadline).await?;
            let (count, time) = (watcher.items.len(), flags::show(timeout));
            require(
                more,
                format_args!("{count} items, but no snapshot_complete within {time}"),
            )?;
        }
        Ok(watcher)
    }

    /// Takes in one message, unless the deadline comes first.
    async fn read(&mut self, deadline: Instant) -> Verdict<bool> {
        let message = timeout_at(deadline, self.stream.message()).await;
        let Some(page) = message
            .ok()
            .filter(|_| Instant::now() < deadline + self.timeout)
        else {
            return Ok(false);
        };
        let (items, removed, complete) = page?
            .ok_or(Stop::Got("the end of the stream".to_owned()))?
            .into_parts();
        self.items.extend(
            items
                .into_iter()
                .map(|item| (P::key(&item).to_owned(), item)),
        );
        removed.iter().for_each(|key| drop(self.items.remove(key)));
        self.markers += u32::from(complete);
        require(self.markers < 2, "a second snapshot_complete on one stream").map(|()| true)
    }

    pub fn show(&self, key: &str) -> String {
        self.items
            .get(key)
            .map_or("not listed".to_owned(), Shown::show)
    }

    async fn wait(
        &mut self,
        key: &str,
        what: &str,
        time: Duration,
        done: impl Fn(Option<&P::Item>) -> bool,
    ) -> Verdict {
        let deadline = Instant::now() + time;
        while !done(self.items.get(key)) {
            let more = self.read(deadline).await?;
            require(
                more,
                format_args!("not {what} after {}: {}", flags::show(time), self.show(key)),
            )?;
        }
        Ok(())
    }

    async fn item(
        &mut self,
        key: &str,
        what: &str,
        time: Duration,
        done: impl Fn(&P::Item) -> bool,
    ) -> Verdict<P::Item> {
        self.wait(key, what, time, |item| item.is_some_and(&done))
            .await?;
        Ok(self.items[key].clone())
    }

    pub async fn until(
        &mut self,
        key: &str,
        what: &str,
        done: impl Fn(&P::Item) -> bool,
    ) -> Verdict<P::Item> {
        self.item(key, what, self.timeout, done).await
    }

    /// The same, for something that includes the start of a container.
    pub async fn in_the_end(
        &mut self,
        key: &str,
        what: &str,
        done: impl Fn(&P::Item) -> bool,
    ) -> Verdict<P::Item> {
        self.item(key, what, self.start_timeout, done).await
    }

    pub async fn gone(&mut self, key: &str) -> Verdict {
        self.wait(key, "removed", self.timeout, |item| item.is_none())
            .await
    }

    /// Requires it of every state for a while.
    pub async fn stays(
        &mut self,
        key: &str,
        what: &str,
        holds: impl Fn(Option<&P::Item>) -> bool,
    ) -> Verdict {
        let deadline = Instant::now() + QUIET;
        loop {
            require(
                holds(self.items.get(key)),
                format_args!("it should stay {what}, but is now: {}", self.show(key)),
            )?;
            if !self.read(deadline).await? {
                return Ok(());
            }
        }
    }

    pub async fn stays_away(&mut self, key: &str) -> Verdict {
        self.stays(key, "unlisted", |item| item.is_none()).await
    }

    /// Succeeds once the stream has broken.
    pub async fn breaks(&mut self) -> bool {
        let deadline = Instant::now() + self.timeout;
        loop {
            match self.read(deadline).await {
                Ok(true) => {}
                other => return other.is_err(),
            }
        }
    }
}

pub fn container(pod: &PodStatus, name: &str) -> ContainerStatus {
    pod.containers
        .iter()
        .find(|container| container.name == name)
        .cloned()
        .unwrap_or_default()
}

pub fn main(pod: &PodStatus) -> ContainerStatus {
    container(pod, MAIN)
}

pub fn exit_code(pod: &PodStatus) -> Option<i32> {
    main(pod).terminated().map(|end| end.exit_code)
}

/// Whether the main container still runs as it did. What a provider leaves out or rounds tells nothing.
pub fn is_same_run(before: &PodStatus, now: &PodStatus) -> bool {
    let (before, now) = (main(before), main(now));
    let start = |container: &ContainerStatus| container.running().and_then(|run| run.started_at);
    let same_start = start(&before).zip(start(&now)).is_none_or(|(before, now)| {
        before == now || (before.nanos.min(now.nanos) == 0 && before.seconds == now.seconds)
    });
    let same_id = before.container_id.is_empty() || before.container_id == now.container_id;
    now.running().is_some() && before.restart_count == now.restart_count && same_start && same_id
}

impl Watcher<WatchPodsResponse> {
    pub async fn running(&mut self, pod: &Pod) -> Verdict<PodStatus> {
        let status = self
            .in_the_end(&pod.uid, "running", |pod| {
                main(pod).running().is_some() || pod.stopped
            })
            .await?;
        require(
            !status.stopped,
            format_args!("it ended instead of running: {}", status.show()),
        )
        .map(|()| status)
    }

    pub async fn stopped(&mut self, pod: &Pod) -> Verdict<PodStatus> {
        self.until(&pod.uid, "stopped", |pod| pod.stopped).await
    }

    pub async fn exits_with(&mut self, pod: &Pod, code: i32) -> Verdict<PodStatus> {
        let status = self
            .in_the_end(&pod.uid, "ended", |pod| {
                exit_code(pod).is_some() || pod.stopped
            })
            .await?;
        require(
            exit_code(&status) == Some(code),
            format_args!("no exit code {code}: {}", status.show()),
        )?;
        Ok(status)
    }

    pub async fn keeps_running(&mut self, before: &PodStatus) -> Verdict {
        let what = format!("as it was ({})", before.show());
        self.stays(&before.uid, &what, |now| {
            now.is_some_and(|now| is_same_run(before, now) && !now.stopped)
        })
        .await
    }

    /// Requires that the main container is not started again.
    pub async fn stays_ended(&mut self, before: &PodStatus) -> Verdict {
        let ended = |now: &PodStatus| {
            main(now).running().is_none() && main(now).restart_count == main(before).restart_count
        };
        self.stays(&before.uid, "ended and listed", |now| {
            now.is_some_and(|now| ended(now) && now.stopped >= before.stopped)
        })
        .await
    }
}
