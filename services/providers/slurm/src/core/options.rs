//! The options of a job that pods and the operator can name, and which of them a pod may set.

use std::{collections::BTreeMap, fmt, str::FromStr};

use farnode_core::text::{clip, one_line};

use super::time_limit;

/// What the keys of a pod's annotations begin with.
pub const PREFIX: &str = "slurm.farnode.dev/";

const MAX_VALUE_BYTES: usize = 256;

/// An option of `sbatch`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum OptionKey {
    Account,
    Qos,
    TimeLimit,
    Constraint,
    Reservation,
}

/// An option's value, which has been checked.
#[derive(Clone, Debug, PartialEq)]
pub enum OptionValue {
    Text(String),
    Minutes(u64),
}

/// Some options of one job.
pub type JobOptions = BTreeMap<OptionKey, OptionValue>;

impl OptionKey {
    const ALL: [Self; 5] = [
        Self::Account,
        Self::Qos,
        Self::TimeLimit,
        Self::Constraint,
        Self::Reservation,
    ];

    /// As annotations and the provider's flags spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Account => "account",
            Self::Qos => "qos",
            Self::TimeLimit => "time-limit",
            Self::Constraint => "constraint",
            Self::Reservation => "reservation",
        }
    }

    fn value(self, text: &str) -> Result<OptionValue, String> {
        let signs = match self {
            Self::TimeLimit => return time_limit::parse(text).map(OptionValue::Minutes),
            Self::Constraint => "_.-+:=&|,*[]()",
            _ => "_.-@+",
        };
        let text = text.trim();
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || signs.contains(c);
        if text.is_empty() || text.len() > MAX_VALUE_BYTES || !text.chars().all(is_allowed) {
            return Err(format!(
                "expected 1 to {MAX_VALUE_BYTES} letters, digits and {signs}"
            ));
        }
        Ok(OptionValue::Text(text.to_owned()))
    }
}

impl FromStr for OptionKey {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let name = text.strip_prefix(PREFIX).unwrap_or(text);
        let found = Self::ALL
            .into_iter()
            .find(|key| key.name().eq_ignore_ascii_case(name));
        found.ok_or_else(|| {
            let known = Self::ALL.map(Self::name).join(", ");
            format!("there is no such option, only {known}")
        })
    }
}

impl OptionValue {
    pub fn minutes(&self) -> Option<u64> {
        match self {
            Self::Minutes(minutes) => Some(*minutes),
            Self::Text(_) => None,
        }
    }
}

impl fmt::Display for OptionValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) => f.write_str(text),
            Self::Minutes(minutes) => f.write_str(&time_limit::show(*minutes)),
        }
    }
}

/// A value of `--job-default`.
#[derive(Clone, Debug)]
pub struct JobDefault {
    /// The one partition that it is for, if it is not for all.
    pub partition: Option<String>,
    key: OptionKey,
    value: OptionValue,
}

impl FromStr for JobDefault {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, value) = text
            .split_once('=')
            .ok_or("expected KEY=VALUE, as in account=physics")?;
        let (partition, key) = match name.rsplit_once(':') {
            Some((partition, key)) => (Some(partition.trim().to_owned()), key),
            None => (None, name),
        };
        let key: OptionKey = key.parse()?;
        let value = key.value(value)?;
        Ok(Self {
            partition,
            key,
            value,
        })
    }
}

/// A value of `--pods-may-set`.
#[derive(Clone, Debug)]
pub enum OptionGrant {
    Nothing,
    Any(OptionKey),
    /// Just this value or, for the time limit, anything up to it.
    Value(OptionKey, OptionValue),
}

impl FromStr for OptionGrant {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.trim().eq_ignore_ascii_case("none") {
            return Ok(Self::Nothing);
        }
        let Some((key, value)) = text.split_once('=') else {
            return text.parse().map(Self::Any);
        };
        let key: OptionKey = key.parse()?;
        Ok(Self::Value(key, key.value(value)?))
    }
}

/// What the operator has decided about options.
#[derive(Default)]
pub struct OptionPolicy {
    pub defaults: Vec<JobDefault>,
    pub grants: Vec<OptionGrant>,
}

impl OptionPolicy {
    /// The defaults of a partition. Its own replace those for all.
    pub fn defaults_of(&self, partition: &str) -> JobOptions {
        let mut options = JobOptions::new();
        for scope in [None, Some(partition)] {
            for default in &self.defaults {
                if default.partition.as_deref() == scope {
                    options.insert(default.key, default.value.clone());
                }
            }
        }
        options
    }

    /// The options in a pod's annotations. The error is for the pod's owner.
    pub fn chosen_by(
        &self,
        annotations: &BTreeMap<String, String>,
        defaults: &JobOptions,
    ) -> Result<JobOptions, String> {
        let mut options = JobOptions::new();
        for (name, text) in annotations
            .iter()
            .filter(|(name, _)| name.starts_with(PREFIX))
        {
            let about = |why| {
                let shown = clip(text, 64);
                one_line(&format!("the annotation {name}={shown:?}: {why}"))
            };
            let key: OptionKey = name.parse().map_err(about)?;
            let value = key.value(text).map_err(about)?;
            if defaults.get(&key) != Some(&value) {
                self.check_grant(key, &value).map_err(about)?;
            }
            options.insert(key, value);
        }
        Ok(options)
    }

    /// The longest time limit that a pod could ask for. `None` if nothing here bounds it.
    pub fn longest_limit(&self, defaults: &JobOptions) -> Option<u64> {
        let granted = self.granted_values(OptionKey::TimeLimit)?;
        let values = granted
            .into_iter()
            .chain(defaults.get(&OptionKey::TimeLimit));
        values.filter_map(OptionValue::minutes).max()
    }

    /// The values that pods may set. `None` means any.
    fn granted_values(&self, wanted: OptionKey) -> Option<Vec<&OptionValue>> {
        let mut values = Vec::new();
        for grant in &self.grants {
            match grant {
                OptionGrant::Any(key) if *key == wanted => return None,
                OptionGrant::Value(key, value) if *key == wanted => values.push(value),
                _ => {}
            }
        }
        Some(values)
    }

    fn check_grant(&self, key: OptionKey, value: &OptionValue) -> Result<(), String> {
        let Some(granted) = self.granted_values(key) else {
            return Ok(());
        };
        let covers = |granted: &&OptionValue| match (granted, value) {
            (OptionValue::Minutes(most), OptionValue::Minutes(wanted)) => wanted <= most,
            _ => *granted == value,
        };
        if granted.iter().any(covers) {
            return Ok(());
        }
        let listed: Vec<String> = granted.iter().map(ToString::to_string).collect();
        let allowed = match key {
            _ if listed.is_empty() => "does not allow it".to_owned(),
            OptionKey::TimeLimit => format!("allows at most {}", listed.join(" or ")),
            _ => format!("allows only {}", listed.join(" or ")),
        };
        Err(format!("the provider's --pods-may-set {allowed}"))
    }
}
