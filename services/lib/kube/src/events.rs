//! Kubernetes Events, sent in the background, aggregated and rate-limited as a kubelet's are.
//!
//! Events are best effort: recording never waits, and under load routine ones yield to the rest.

use std::{collections::HashMap, time::Duration};

use farnode_server::text;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use kube::{
    Api, Client, Resource,
    api::{ObjectMeta, Patch, PatchParams, PostParams},
};
use serde_json::json;
use tokio::{sync::mpsc, time::Instant};

use crate::{ApiError, Bucket, api_time};

const QUEUE: usize = 1000;

/// How long a repeat still counts as the same Event.
const MEMORY: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub struct Recorder {
    urgent: mpsc::Sender<Note>,
    routine: mpsc::Sender<Note>,
}

struct Note {
    about: ObjectReference,
    warning: bool,
    reason: String,
    message: String,
    at: Timestamp,
}

/// What an Event about this object refers to.
pub fn about<K: Resource<DynamicType = ()>>(object: &K) -> ObjectReference {
    object.object_ref(&())
}

impl Recorder {
    /// A recorder, and the work of sending what it records.
    pub fn new(client: Client, component: &'static str) -> (Self, impl Future<Output = ()>) {
        let ((urgent, mut first), (routine, mut rest)) =
            (mpsc::channel(QUEUE), mpsc::channel(QUEUE));
        let send = async move {
            let mut sink = Sink {
                client,
                component,
                history: History::default(),
            };
            let routine_pace = Bucket::per_second(20, 100);
            loop {
                let note = tokio::select! {
                    biased;
                    Some(note) = first.recv() => note,
                    Some(note) = rest.recv() => if routine_pace.try_take() { note } else { continue },
                    else => return,
                };
                if let Err(error) = sink.send(note).await {
                    tracing::debug!(%error, "cannot record an Event");
                }
            }
        };
        (Self { urgent, routine }, send)
    }

    /// A Normal Event that may be dropped under load.
    pub fn routine(&self, about: ObjectReference, reason: &str, message: &str) {
        record(&self.routine, about, false, reason, message);
    }

    /// A Normal Event that is rare enough not to yield.
    pub fn normal(&self, about: ObjectReference, reason: &str, message: &str) {
        record(&self.urgent, about, false, reason, message);
    }

    pub fn warning(&self, about: ObjectReference, reason: &str, message: &str) {
        record(&self.urgent, about, true, reason, message);
    }
}

fn record(
    queue: &mpsc::Sender<Note>,
    about: ObjectReference,
    warning: bool,
    reason: &str,
    message: &str,
) {
    let (reason, message) = (
        text::one_line(text::clip(reason, 128)),
        text::one_line(message),
    );
    let _ = queue.try_send(Note {
        about,
        warning,
        reason,
        message,
        at: Timestamp::now(),
    });
}

/// What was recently said about each object.
#[derive(Default)]
struct History {
    objects: HashMap<(Option<String>, Option<String>), Said>,
    swept: Option<Instant>,
}

struct Said {
    last: Instant,
    /// By reason, so that a flood of one kind of Event cannot silence another.
    budgets: HashMap<String, Bucket>,
    series: HashMap<(String, String), Series>,
}

#[derive(Clone, Debug, PartialEq)]
struct Series {
    name: String,
    count: i32,
    first: Timestamp,
}

impl History {
    /// The most reasons, and the most messages, that are remembered for one object.
    const VARIETY: usize = 64;

    /// Counts the note, and returns its series unless the object has had too many such Events.
    fn admit(&mut self, note: &Note) -> Option<Series> {
        let now = Instant::now();
        if self.swept.is_none_or(|swept| now - swept > MEMORY / 10) {
            self.objects.retain(|_, said| now - said.last < MEMORY);
            self.swept = Some(now);
        }
        let fresh = || Said {
            last: now,
            budgets: HashMap::new(),
            series: HashMap::new(),
        };
        let said = self
            .objects
            .entry((note.about.uid.clone(), note.about.name.clone()))
            .or_insert_with(fresh);
        said.last = now;
        if said.budgets.len() >= Self::VARIETY && !said.budgets.contains_key(&note.reason) {
            return None;
        }
        if said.series.len() >= Self::VARIETY {
            said.series.clear();
        }
        let series = said
            .series
            .entry((note.reason.clone(), note.message.clone()))
            .or_insert_with(|| {
                let object = text::clip(note.about.name.as_deref().unwrap_or("object"), 200)
                    .trim_end_matches(['-', '.']);
                Series {
                    name: format!("{object}.{:x}", note.at.as_nanosecond()),
                    count: 0,
                    first: note.at,
                }
            });
        series.count = series.count.saturating_add(1);
        let budget = said.budgets.entry(note.reason.clone());
        budget
            .or_insert_with(|| Bucket::new(Duration::from_secs(60), 10))
            .try_take()
            .then(|| series.clone())
    }
}

struct Sink {
    client: Client,
    component: &'static str,
    history: History,
}

impl Sink {
    async fn send(&mut self, note: Note) -> Result<(), ApiError> {
        let Some(series) = self.history.admit(&note) else {
            return Ok(());
        };
        let api: Api<Event> = Api::namespaced(
            self.client.clone(),
            note.about.namespace.as_deref().unwrap_or("default"),
        );
        if series.count > 1 {
            let repeat =
                Patch::Merge(json!({"count": series.count, "lastTimestamp": api_time(note.at)}));
            match api
                .patch(&series.name, &PatchParams::default(), &repeat)
                .await
                .map_err(ApiError::from)
            {
                Err(error) if error.is(404) => {}
                other => return other.map(drop),
            }
        }
        let event = Event {
            metadata: ObjectMeta {
                name: Some(series.name),
                ..Default::default()
            },
            involved_object: note.about,
            type_: Some(if note.warning { "Warning" } else { "Normal" }.to_owned()),
            reason: Some(note.reason),
            message: Some(note.message),
            count: Some(series.count),
            first_timestamp: Some(api_time(series.first)),
            last_timestamp: Some(api_time(note.at)),
            source: Some(EventSource {
                component: Some(self.component.to_owned()),
                host: None,
            }),
            reporting_component: Some(self.component.to_owned()),
            ..Default::default()
        };
        api.create(&PostParams::default(), &event).await?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn note(reason: &str) -> Note {
        let about = ObjectReference {
            name: Some("pod".into()),
            uid: Some("u".into()),
            ..Default::default()
        };
        Note {
            about,
            warning: true,
            reason: reason.into(),
            message: "m".into(),
            at: Timestamp::now(),
        }
    }

    #[tokio::test(start_paused = true)]
    async fn repeats_share_one_event_and_a_flood_silences_only_itself() {
        let mut history = History::default();
        let sent: Vec<_> = (0..100)
            .filter_map(|_| history.admit(&note("BackOff")))
            .collect();
        assert_eq!(
            sent.iter().map(|series| series.count).collect::<Vec<_>>(),
            (1..=10).collect::<Vec<_>>()
        );
        assert!(sent.iter().all(|series| series.name == sent[0].name));
        assert_eq!(history.admit(&note("Killing")).unwrap().count, 1);
        tokio::time::advance(Duration::from_secs(61)).await;
        assert_eq!(history.admit(&note("BackOff")).unwrap().count, 101);
    }
}
