//! Asks EC2 whether an instance is up, and since when.

use std::time::Duration;

use jiff::Timestamp;
use serde::Deserialize;

use super::{
    client::{AwsCall, AwsClient},
    endpoints::AwsService,
    error::AwsCallError,
};
use crate::{notice::InstanceId, plan::Ec2Report};

const API_VERSION: &str = "2016-11-15";
const ACTION: &str = "DescribeInstances";

/// A spot instance's drain waits for this call, and can do without its answer.
const DEADLINE: Duration = Duration::from_secs(3);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct DescribedInstances {
    reservation_set: Ec2Set<Ec2Reservation>,
}

#[derive(Deserialize)]
struct Ec2Set<T> {
    #[serde(default = "Vec::new")]
    item: Vec<T>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Ec2Reservation {
    instances_set: Ec2Set<Ec2Instance>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Ec2Instance {
    instance_state: Ec2InstanceState,
    /// EC2 sets this anew whenever a stopped instance is started.
    launch_time: Timestamp,
}

#[derive(Deserialize)]
struct Ec2InstanceState {
    name: String,
}

impl AwsClient {
    pub async fn describe_instance(&self, id: &InstanceId) -> Result<Ec2Report, AwsCallError> {
        let parameters = [("InstanceId.1", id.as_str())];
        let call = AwsCall {
            deadline: DEADLINE,
            ..AwsCall::query(AwsService::Ec2, API_VERSION, ACTION, &parameters)
        };
        match self.call(call).await {
            Ok(answer) => report(&answer).ok_or_else(|| AwsCallError::unreadable(ACTION)),
            Err(error)
                if error.has_code("InvalidInstanceID.NotFound")
                    || error.has_code("InvalidInstanceID.Malformed") =>
            {
                Ok(Ec2Report::NotFound)
            }
            Err(error) => Err(error),
        }
    }
}

fn report(answer: &[u8]) -> Option<Ec2Report> {
    let described: DescribedInstances = quick_xml::de::from_reader(answer).ok()?;
    let reservations = described.reservation_set.item.into_iter();
    let mut instances = reservations.flat_map(|reservation| reservation.instances_set.item);
    let Some(instance) = instances.next() else {
        return Some(Ec2Report::NotFound);
    };
    Some(match instance.instance_state.name.as_str() {
        "pending" | "running" => Ec2Report::Up {
            since: instance.launch_time,
        },
        _ => Ec2Report::Down,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_gives_the_state_and_the_last_start() {
        let answer = |reservations: &str| {
            let xml =
                format!("<Response><reservationSet>{reservations}</reservationSet></Response>");
            report(xml.as_bytes())
        };
        let in_state = |state: &str| {
            answer(&format!(
                "<item><groupSet/><instancesSet><item>
                    <instanceState><code>0</code><name>{state}</name></instanceState>
                    <launchTime>2030-01-01T00:00:00.000Z</launchTime>
                    <tagSet><item><key>name</key></item></tagSet>
                </item></instancesSet></item>"
            ))
        };
        let since = "2030-01-01T00:00:00Z".parse().unwrap();
        assert_eq!(in_state("pending"), Some(Ec2Report::Up { since }));
        assert_eq!(in_state("stopping"), Some(Ec2Report::Down));
        assert_eq!(answer(""), Some(Ec2Report::NotFound));
        assert_eq!(report(b"<html>a proxy's page</html>"), None);
    }
}
