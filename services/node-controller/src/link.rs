//! Listens to one provider: its nodes, and whether it still answers.

use std::time::Duration;

use farnode_clients::{
    provider::{self, Entries, Page, Provider, Session},
    standing,
};
use farnode_kube::names::NodeName;
use farnode_proto::provider::{Node, WatchNodesResponse};
use farnode_server::text;
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until},
};
use tonic::{Code, Status};

use crate::{offer, plan::Word, world::World};

const PING_INTERVAL: Duration = Duration::from_secs(1);

/// Since when the provider owes an answer, and the last thing that went wrong. Counting from the first call that
/// it missed, not from its last answer, is what lets a restart take the whole grace.
#[derive(Clone)]
struct Owed {
    since: Instant,
    error: String,
}

struct Link<'a> {
    provider: &'a Provider,
    world: &'a World,
    grace: Duration,
    owed: watch::Sender<Option<Owed>>,
}

pub async fn follow(provider: &Provider, cluster_id: &str, world: &World, grace: Duration) {
    let link = Link {
        provider,
        world,
        grace,
        owed: watch::Sender::new(None),
    };
    link.expect_answer();
    let lost = |status: &Status| {
        world.disconnect(&provider.name);
        link.failed(status);
    };
    tokio::join!(
        provider.keep_connected(cluster_id, |session| link.serve(session), lost),
        link.judge()
    );
}

impl Link<'_> {
    fn expect_answer(&self) {
        self.owed.send_modify(|owed| {
            owed.get_or_insert_with(|| Owed {
                since: Instant::now(),
                error: "no reply".to_owned(),
            });
        });
    }

    fn failed(&self, status: &Status) {
        self.owed.send_modify(|owed| {
            let since = owed.as_ref().map_or_else(Instant::now, |owed| owed.since);
            *owed = Some(Owed {
                since,
                error: text::status(status),
            });
        });
    }

    /// Tells the world when the provider has owed an answer for its whole grace, and when it no longer does.
    async fn judge(&self) {
        let (mut owed, mut reported) = (self.owed.subscribe(), None::<Instant>);
        loop {
            let current = owed.borrow_and_update().clone();
            let due = current.as_ref().map(|owed| owed.since + self.grace);
            match current {
                None if reported.take().is_some() => {
                    tracing::info!(provider = %self.provider.name, "the provider answers again");
                    self.world.set_silent(&self.provider.name, None);
                }
                // A new error is passed on once a minute at most: each costs a write for every node.
                Some(Owed { since, error })
                    if since.elapsed() >= self.grace
                        && reported.is_none_or(|at| at.elapsed().as_secs() >= 60) =>
                {
                    if reported.replace(Instant::now()).is_none() {
                        tracing::error!(provider = %self.provider.name, error, "the provider is silent; its nodes turn NotReady");
                    }
                    self.world.set_silent(&self.provider.name, Some(error));
                }
                _ => {}
            }
            tokio::select! {
                _ = owed.changed() => {}
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() && reported.is_none() => {}
            }
        }
    }

    async fn serve(&self, session: Session) -> Status {
        let served = async {
            let (mut watch, snapshot) = provider::snapshot(session.watch_nodes()).await?;
            tracing::info!(provider = %self.provider.name, nodes = snapshot.len(), "connected to the provider");
            self.world
                .hear(&self.provider.name, words(snapshot, &session), true);
            let changes = async {
                loop {
                    self.world
                        .queue(&self.provider.name)
                        .room(WatchNodesResponse::LIMIT)
                        .await;
                    self.world.hear(
                        &self.provider.name,
                        words(watch.changes().await?, &session),
                        false,
                    );
                }
            };
            tokio::select! {
                result = changes => result,
                status = self.ping(&session) => Err(status),
            }
        };
        let Err(status): Result<std::convert::Infallible, _> = served.await;
        status
    }

    /// Pings until one goes unanswered, since the connection may then be dead. An error is an answer.
    async fn ping(&self, session: &Session) -> Status {
        loop {
            self.expect_answer();
            let answer = session.ping(self.grace).await;
            standing::note(&self.provider.name, answer.as_ref().copied());
            match answer {
                Ok(()) => drop(self.owed.send_replace(None)),
                Err(status) if status.code() == Code::DeadlineExceeded => return status,
                Err(status) => self.failed(&status),
            }
            sleep(PING_INTERVAL.min(self.grace / 2)).await;
        }
    }
}

fn words(entries: Entries<Node>, session: &Session) -> Vec<(NodeName, Word)> {
    let word = |node: Node| {
        let ready = offer::readiness(&node);
        offer::check(node, &session.info).map_or_else(
            |problem| Word::Invalid(problem, ready),
            |offer| Word::Offered(offer.into()),
        )
    };
    (entries.into_iter())
        .map(|(name, node)| {
            (
                text::one_line(&name).as_str().into(),
                node.map_or(Word::Withdrawn, word),
            )
        })
        .collect()
}
