//! Keeps one cluster's credential current, for all of a process's clients.
//!
//! Nothing runs in the background. Each request asks for the credential, and that reads the files
//! again if the last reading is old.

use std::{sync::Arc, time::Duration};

use kube::{Config, config::ExecConfig};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use super::{
    credential::Credential,
    error::{ConfigError, ConfigProblem},
    plugin::ExecPlugin,
    source::ConfigSource,
};

/// For how long one reading of the files serves.
pub const REREAD_AFTER: Duration = Duration::from_secs(1);

pub struct CredentialStore {
    /// Where the configuration comes from, for messages.
    pub origin: String,
    /// Notified when a request gets a 401, or no credential.
    pub trouble: Notify,
    readings: Mutex<FileReadings>,
}

struct FileReadings {
    source: ConfigSource,
    read_at: Instant,
    last_good: UserSettings,
    /// Why the latest reading failed, if it did, so that each failure is logged once.
    problem: Option<ConfigProblem>,
}

/// What the files held at one time.
struct UserSettings {
    credential: Arc<Credential>,
    plugin: Option<ExecPlugin>,
}

impl CredentialStore {
    /// `first` is what `source` has just given.
    pub fn new(origin: &str, source: ConfigSource, first: Config) -> Result<Self, ConfigProblem> {
        let settings = UserSettings::read(first)?;
        settings.credential.check()?;
        Ok(Self {
            origin: origin.to_owned(),
            trouble: Notify::new(),
            readings: Mutex::new(FileReadings {
                source,
                read_at: Instant::now(),
                last_good: settings,
                problem: None,
            }),
        })
    }

    /// The credential to send now. It is the same `Arc` until it changes. Only a plugin can make
    /// this wait or fail: while the files are broken, the last good ones stay in use.
    pub async fn current(&self) -> Result<Arc<Credential>, ConfigError> {
        let run = {
            let mut readings = self.readings.lock();
            if readings.read_at.elapsed() >= REREAD_AFTER {
                readings.refresh(&self.origin);
            }
            match &mut readings.last_good.plugin {
                Some(plugin) => plugin.current_run(),
                None => return Ok(readings.last_good.credential.clone()),
            }
        };
        let outcome = run.await.outcome;
        outcome.map_err(|problem| problem.within(&self.origin))
    }
}

impl FileReadings {
    fn refresh(&mut self, origin: &str) {
        let reading = self.read_change();
        self.read_at = Instant::now();
        match reading {
            Ok(None) => self.problem = None,
            Ok(Some(settings)) => {
                tracing::info!("loaded a new credential from {origin}");
                self.last_good = settings;
                self.problem = None;
            }
            Err(problem) if self.problem.as_ref() == Some(&problem) => {}
            Err(problem) => {
                let error = problem.clone().within(origin);
                tracing::warn!(%error, "the last good credential stays in use");
                self.problem = Some(problem);
            }
        }
    }

    /// What the files hold, or `None` if that is what is in use.
    fn read_change(&mut self) -> Result<Option<UserSettings>, ConfigProblem> {
        let (config, _) = self.source.read()?;
        let new = UserSettings::read(config)?;
        let old = &self.last_good;
        // Its credential is another cluster's secret, which this one must not be sent.
        if new.credential.server() != old.credential.server() {
            return Err(ConfigProblem::new(
                "it now names another server, which takes a restart",
            ));
        }
        if new.is_same_as(old) {
            return Ok(None);
        }
        // A file that is half written can be valid, and lack these.
        if new.is_anonymous() && !old.is_anonymous() {
            return Err(ConfigProblem::new("it no longer has a credential"));
        }
        if new.credential.trusts_nobody() && !old.credential.trusts_nobody() {
            return Err(ConfigProblem::new("its certificate authority is empty"));
        }
        new.credential.check()?;
        Ok(Some(new))
    }
}

impl UserSettings {
    fn read(config: Config) -> Result<Self, ConfigProblem> {
        let (credential, plugin) = Credential::read(config)?;
        let credential = Arc::new(credential);
        Ok(Self {
            plugin: plugin.map(|config| ExecPlugin::new(config, credential.clone())),
            credential,
        })
    }

    fn plugin_config(&self) -> Option<&ExecConfig> {
        self.plugin.as_ref().map(ExecPlugin::config)
    }

    fn is_same_as(&self, other: &Self) -> bool {
        let plugin = |settings: &Self| serde_json::to_value(settings.plugin_config()).ok();
        self.credential.is_same_as(&other.credential) && plugin(self) == plugin(other)
    }

    fn is_anonymous(&self) -> bool {
        self.plugin.is_none() && self.credential.is_anonymous()
    }
}
