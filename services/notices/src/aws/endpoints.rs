//! Finds the region, and the URL of each of AWS's services.

use std::str::FromStr;

use reqsign_aws_v4::Profile;
use reqsign_core::Context;
use reqwest::Url;

use super::{error::AwsSetupError, host::variable};

/// The URL of a standard SQS queue.
#[derive(Clone, Debug)]
pub struct QueueUrl(Url);

impl FromStr for QueueUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let Some(url) = web_url(text).filter(|url| url.path() != "/") else {
            return Err("write the queue's URL, as https://sqs.REGION.amazonaws.com/ACCOUNT/NAME");
        };
        if url.path().ends_with(".fifo") {
            return Err("in a FIFO queue one drain would hold up the next; use a standard queue");
        }
        Ok(Self(url))
    }
}

impl QueueUrl {
    pub fn as_str(&self) -> &str {
        self.0.as_str().trim_end_matches('/')
    }

    /// The region and the domain in the host's name, if it is one of AWS's.
    fn region_and_domain(&self) -> Option<(&str, &str)> {
        let host = self.0.host_str()?;
        let domains = [
            "amazonaws.com",
            "amazonaws.com.cn",
            "amazonaws.eu",
            "api.aws",
        ];
        domains.into_iter().find_map(|domain| {
            let labels: Vec<_> = host
                .strip_suffix(domain)?
                .strip_suffix('.')?
                .split('.')
                .collect();
            match labels[..] {
                ["sqs" | "sqs-fips", region] | [_, "sqs", region, "vpce"] => Some((region, domain)),
                [region, "queue"] => Some((region, domain)),
                ["queue"] => Some(("us-east-1", domain)),
                _ => None,
            }
        })
    }

    fn origin(&self) -> Url {
        let mut origin = self.0.clone();
        origin.set_path("/");
        origin
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum AwsService {
    Sqs,
    AutoScaling,
    Ec2,
}

impl AwsService {
    /// Its name in signatures and in hosts' names.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sqs => "sqs",
            Self::AutoScaling => "autoscaling",
            Self::Ec2 => "ec2",
        }
    }

    fn endpoint_variable(self) -> &'static str {
        match self {
            Self::Sqs => "AWS_ENDPOINT_URL_SQS",
            Self::AutoScaling => "AWS_ENDPOINT_URL_AUTO_SCALING",
            Self::Ec2 => "AWS_ENDPOINT_URL_EC2",
        }
    }
}

pub struct AwsEndpoints {
    pub region: String,
    sqs: Url,
    auto_scaling: Url,
    ec2: Url,
}

impl AwsEndpoints {
    pub fn find(
        queue: &QueueUrl,
        context: &Context,
        profile: &Profile,
    ) -> Result<Self, AwsSetupError> {
        // SQS refuses a signature for any region but the queue's, so that one comes first.
        let region = match queue.region_and_domain() {
            Some((region, _)) => region,
            None => profile.region().unwrap_or_default().trim(),
        };
        let is_plain = region
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        if region.is_empty() || !is_plain {
            let advice =
                "the queue's URL names no region; set AWS_REGION to one, such as eu-west-1";
            return Err(AwsSetupError(advice.to_owned()));
        }
        Ok(Self {
            region: region.to_owned(),
            sqs: endpoint(AwsService::Sqs, queue, context, profile)?,
            auto_scaling: endpoint(AwsService::AutoScaling, queue, context, profile)?,
            ec2: endpoint(AwsService::Ec2, queue, context, profile)?,
        })
    }

    pub fn of(&self, service: AwsService) -> &Url {
        match service {
            AwsService::Sqs => &self.sqs,
            AwsService::AutoScaling => &self.auto_scaling,
            AwsService::Ec2 => &self.ec2,
        }
    }
}

fn endpoint(
    service: AwsService,
    queue: &QueueUrl,
    context: &Context,
    profile: &Profile,
) -> Result<Url, AwsSetupError> {
    let (setting, text) = match configured_endpoint(service, context, profile) {
        Some(configured) => configured,
        None => match queue.region_and_domain() {
            Some((region, domain)) if service != AwsService::Sqs => {
                let url = format!("https://{}.{region}.{domain}", service.name());
                ("--queue-url", url)
            }
            // A queue that is not AWS's is an emulator's, whose calls must not go to AWS.
            _ => return Ok(queue.origin()),
        },
    };
    web_url(&text)
        .ok_or_else(|| AwsSetupError(format!("{setting} must be a URL such as https://HOST:PORT")))
}

/// The name and the value of the setting that gives the service's endpoint, if one does.
fn configured_endpoint(
    service: AwsService,
    context: &Context,
    profile: &Profile,
) -> Option<(&'static str, String)> {
    let ignore = variable(context, "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS");
    let ignore = ignore
        .as_deref()
        .or(profile.get("ignore_configured_endpoint_urls"));
    if ignore.is_some_and(|value| value.eq_ignore_ascii_case("true")) {
        return None;
    }
    for name in [service.endpoint_variable(), "AWS_ENDPOINT_URL"] {
        if let Some(value) = variable(context, name) {
            return Some((name, value));
        }
    }
    let value = profile.get("endpoint_url")?;
    Some(("the profile's endpoint_url", value.to_owned()))
}

/// An HTTP or HTTPS URL with nothing but a host, a port and a path.
fn web_url(text: &str) -> Option<Url> {
    let url = Url::parse(text.trim()).ok()?;
    let has_user = !url.username().is_empty() || url.password().is_some();
    let has_extras = has_user || url.query().is_some() || url.fragment().is_some();
    (matches!(url.scheme(), "http" | "https") && !has_extras).then_some(url)
}

#[cfg(test)]
mod tests {
    use reqsign_aws_v4::SharedConfig;
    use reqsign_core::StaticEnv;

    use super::*;

    const QUEUE: &str = "https://sqs.eu-west-1.amazonaws.com/1/q";

    /// The region, and the endpoints of SQS and Auto Scaling. This context can reach nothing.
    async fn found(queue: &str, variables: &[(&str, &str)]) -> String {
        let envs = variables
            .iter()
            .map(|(name, value)| (name.to_string(), value.to_string()));
        let context = Context::new().with_env(StaticEnv {
            home_dir: None,
            envs: envs.collect(),
        });
        let profile = SharedConfig::new().load(&context).await.unwrap();
        match AwsEndpoints::find(&queue.parse().unwrap(), &context, &profile) {
            Ok(found) => format!("{} {} {}", found.region, found.sqs, found.auto_scaling),
            Err(error) => error.to_string(),
        }
    }

    #[tokio::test]
    async fn the_queues_url_gives_the_region_and_the_endpoints() {
        let cases = [
            ("sqs.eu-west-1.amazonaws.com", "eu-west-1", "amazonaws.com"),
            (
                "sqs.cn-north-1.amazonaws.com.cn",
                "cn-north-1",
                "amazonaws.com.cn",
            ),
            (
                "eu-west-2.queue.amazonaws.com",
                "eu-west-2",
                "amazonaws.com",
            ),
            (
                "vpce-1.sqs.us-east-2.vpce.amazonaws.com",
                "us-east-2",
                "amazonaws.com",
            ),
        ];
        for (host, region, domain) in cases {
            assert_eq!(
                found(&format!("https://{host}/1/q"), &[("AWS_REGION", "other")]).await,
                format!("{region} https://{host}/ https://autoscaling.{region}.{domain}/")
            );
        }
    }

    #[tokio::test]
    async fn an_emulators_queue_needs_a_region_and_gets_every_call() {
        let queue = "http://127.0.0.1:1/1/q";
        assert!(found(queue, &[]).await.contains("set AWS_REGION"));
        assert_eq!(
            found(queue, &[("AWS_DEFAULT_REGION", "r")]).await,
            "r http://127.0.0.1:1/ http://127.0.0.1:1/"
        );
    }

    #[tokio::test]
    async fn a_services_own_variable_comes_first_unless_all_are_ignored() {
        let mut variables = vec![
            ("AWS_ENDPOINT_URL", "http://all"),
            ("AWS_ENDPOINT_URL_AUTO_SCALING", "http://own"),
        ];
        assert_eq!(
            found(QUEUE, &variables).await,
            "eu-west-1 http://all/ http://own/"
        );
        variables.push(("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "TRUE"));
        assert_eq!(found(QUEUE, &variables).await, found(QUEUE, &[]).await);

        let error = found(QUEUE, &[("AWS_ENDPOINT_URL", "localhost:1")]).await;
        assert!(error.starts_with("AWS_ENDPOINT_URL must be"), "{error}");
    }

    #[test]
    fn only_the_url_of_a_standard_queue_is_taken() {
        let arn = "arn:aws:sqs:eu-west-1:1:q";
        for text in [
            "",
            "q",
            arn,
            "https://h",
            "https://u:p@h/1/q",
            "https://h/1/q.fifo",
        ] {
            assert!(text.parse::<QueueUrl>().is_err(), "{text}");
        }
    }
}
