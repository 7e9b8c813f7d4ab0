//! Messages as AWS writes them.

use jiff::Timestamp;

use super::moto::REGION;
use crate::fixtures::*;

/// A hook as Auto Scaling sends it straight to a queue.
pub fn hook(instance: &str, group: &str, token: &str) -> Value {
    json!({
        "Origin": "AutoScalingGroup",
        "Destination": "EC2",
        "Service": "AWS Auto Scaling",
        "Time": Timestamp::now(),
        "AccountId": "123456789012",
        "LifecycleTransition": "autoscaling:EC2_INSTANCE_TERMINATING",
        "LifecycleHookName": "drain",
        "LifecycleActionToken": token,
        "AutoScalingGroupName": group,
        "EC2InstanceId": instance,
    })
}

pub fn through_sns(message: &Value) -> Value {
    json!({
        "Type": "Notification",
        "TopicArn": format!("arn:aws:sns:{REGION}:123456789012:notices"),
        "Message": message.to_string(),
        "Timestamp": Timestamp::now(),
    })
}

pub fn hook_through_event_bridge(hook: &Value) -> Value {
    let detail = merged(
        hook.clone(),
        json!({"Time": null, "Service": null, "AccountId": null}),
    );
    event(
        "aws.autoscaling",
        "EC2 Instance-terminate Lifecycle Action",
        detail,
    )
}

pub fn spot(instance: &str) -> Value {
    let detail = json!({"instance-id": instance, "instance-action": "terminate"});
    event("aws.ec2", "EC2 Spot Instance Interruption Warning", detail)
}

pub fn state(instance: &str, state: &str) -> Value {
    let detail = json!({"instance-id": instance, "state": state});
    event("aws.ec2", "EC2 Instance State-change Notification", detail)
}

pub fn maintenance(instances: &[&str]) -> Value {
    let entities: Vec<_> = instances
        .iter()
        .map(|id| json!({"entityValue": id}))
        .collect();
    let detail = json!({
        "service": "EC2",
        "eventTypeCode": "AWS_EC2_INSTANCE_RETIREMENT_SCHEDULED",
        "eventTypeCategory": "scheduledChange",
        "statusCode": "upcoming",
        "affectedEntities": entities,
    });
    event("aws.health", "AWS Health Event", detail)
}

pub fn event(source: &str, detail_type: &str, detail: Value) -> Value {
    json!({
        "version": "0",
        "source": source,
        "detail-type": detail_type,
        "account": "123456789012",
        "region": REGION,
        "time": Timestamp::from_second(Timestamp::now().as_second()).unwrap(),
        "detail": detail,
    })
}
