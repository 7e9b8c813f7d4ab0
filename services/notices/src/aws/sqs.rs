//! Receives, hides and deletes the queue's messages.

use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    client::{AwsCall, AwsClient, CALL_DEADLINE},
    endpoints::AwsService,
    error::AwsCallError,
};

/// The longest that SQS lets a poll wait for a message.
pub const LONGEST_POLL: Duration = Duration::from_secs(20);

/// The most messages that SQS gives to one poll.
const MAX_BATCH: usize = 10;

/// One delivery of a message. It has no `Debug`, since its body may hold a hook's token.
pub struct QueueMessage {
    pub id: String,
    /// Names this delivery in later calls.
    pub receipt: String,
    pub body: String,
    pub sent: Timestamp,
}

impl AwsClient {
    /// Waits up to `wait` for at most `most` messages, which are then hidden for `visibility`.
    pub async fn receive(
        &self,
        most: usize,
        wait: Duration,
        visibility: Duration,
    ) -> Result<Vec<QueueMessage>, AwsCallError> {
        const ACTION: &str = "ReceiveMessage";
        let most = most.min(MAX_BATCH);
        let parameters = json!({
            "MaxNumberOfMessages": most,
            "WaitTimeSeconds": wait.as_secs(),
            "VisibilityTimeout": visibility.as_secs(),
            "MessageSystemAttributeNames": ["SentTimestamp"],
        });
        let answer = self.call_sqs(ACTION, parameters, wait).await?;
        let answer: Value =
            serde_json::from_slice(&answer).map_err(|_| AwsCallError::unreadable(ACTION))?;
        let messages = answer["Messages"].as_array().into_iter().flatten();
        Ok(messages.take(most).filter_map(message).collect())
    }

    /// Hides a message from every reader of the queue, for this long from now.
    pub async fn hide(&self, receipt: &str, duration: Duration) -> Result<(), AwsCallError> {
        let parameters = json!({"ReceiptHandle": receipt, "VisibilityTimeout": duration.as_secs()});
        self.call_sqs("ChangeMessageVisibility", parameters, Duration::ZERO)
            .await?;
        Ok(())
    }

    pub async fn delete(&self, receipt: &str) -> Result<(), AwsCallError> {
        let parameters = json!({"ReceiptHandle": receipt});
        self.call_sqs("DeleteMessage", parameters, Duration::ZERO)
            .await?;
        Ok(())
    }

    async fn call_sqs(
        &self,
        action: &'static str,
        mut parameters: Value,
        wait: Duration,
    ) -> Result<Bytes, AwsCallError> {
        parameters["QueueUrl"] = self.queue.as_str().into();
        let call = AwsCall {
            service: AwsService::Sqs,
            action,
            body: parameters.to_string(),
            deadline: wait + CALL_DEADLINE,
        };
        self.call(call).await
    }
}

fn message(fields: &Value) -> Option<QueueMessage> {
    let sent = fields["Attributes"]["SentTimestamp"]
        .as_str()
        .and_then(|milliseconds| Timestamp::from_millisecond(milliseconds.parse().ok()?).ok());
    Some(QueueMessage {
        id: fields["MessageId"].as_str()?.to_owned(),
        receipt: fields["ReceiptHandle"].as_str()?.to_owned(),
        body: fields["Body"].as_str().unwrap_or_default().to_owned(),
        sent: sent.unwrap_or_else(Timestamp::now),
    })
}
