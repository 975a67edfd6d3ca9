//! `ec2_ssm`: commands on an existing instance, which is never made, installed on or removed.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::sdk::{Adapter, CONTROL_TIMEOUT, Failure, Pending, Reply, Request, Sdk};
use super::whole_seconds;
use crate::config::Settings;
use crate::ecosystems::shell_command;
use crate::error::{Error, Result};
use crate::exec::{Exit, Kill, Limit, Output, Process, Program, Stream};
use crate::policy::paths::WorkspacePath;
use crate::providers::{Access, Backend, Principal, Provider, Sandbox, Task, unknown_language};
use crate::text;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// The least that SSM takes for how long a command may wait to be delivered.
const DELIVERY_SECONDS: u32 = 30;
/// Each stream's field in an invocation, and the characters after which SSM cuts it.
const STREAMS: [(Stream, &str, usize); 2] = [
    (Stream::Stdout, "/StandardOutputContent", 24_000),
    (Stream::Stderr, "/StandardErrorContent", 8_000),
];

/// The `ec2_ssm` backend.
pub static BACKEND: Backend = Backend {
    name: "ec2_ssm",
    default_settings: Settings::default,
    gaps: |_| Vec::new(),
    build: |parts| Ok(Arc::new(SsmProvider::new(Arc::clone(&parts.adapter)))),
};

/// The SSM provider.
pub struct SsmProvider {
    sdk: Sdk,
}

impl SsmProvider {
    /// A provider over `adapter`.
    pub fn new(adapter: Arc<dyn Adapter>) -> Self {
        Self { sdk: Sdk::new(adapter) }
    }
}

#[async_trait]
impl Provider for SsmProvider {
    async fn create(&self, _: &Access, _: &CancellationToken) -> Result<Arc<dyn Sandbox>> {
        Err(Error::Config(
            "ec2_ssm only attaches; set ec2_ssm.attach_to to an instance's id".into(),
        ))
    }

    async fn attach(&self, id: &str, access: &Access) -> Result<Arc<dyn Sandbox>> {
        let instance = Instance::new(id, self.sdk.clone(), &access.principal)?;
        instance.check().await?;
        Ok(Arc::new(instance))
    }

    async fn destroy(&self, _: &str) -> Result<()> {
        Ok(())
    }
}

/// An instance, as one identity reaches it.
struct Instance {
    id: String,
    sdk: Sdk,
    /// The arguments of `AssumeRole`, or null for the worker's own credentials.
    role: Value,
    run_as: Option<String>,
}

impl Instance {
    fn new(id: &str, sdk: Sdk, principal: &Principal) -> Result<Self> {
        let mut instance = Self { id: id.to_owned(), sdk, role: Value::Null, run_as: None };
        if principal.mode != "user" {
            return Ok(instance);
        }
        let credential = |key: &str| match principal.credentials.get(key) {
            None | Some(Value::Null) => Ok(None),
            Some(Value::String(value)) => Ok(Some(value.clone()).filter(|value| !value.is_empty())),
            Some(_) => {
                Err(Error::Policy(format!("the principal's credentials['{key}'] must be a string")))
            }
        };
        let role = credential("role_arn")?.ok_or_else(|| {
            Error::Policy(
                "ec2_ssm in user mode needs credentials['role_arn'] on the principal".into(),
            )
        })?;
        let session: String = format!("ak-sandbox-{}", principal.subject)
            .chars()
            .map(|c| if c.is_ascii_alphanumeric() || "+=,.@-".contains(c) { c } else { '_' })
            .take(64)
            .collect();
        instance.role = json!({"RoleArn": role, "RoleSessionName": session});
        instance.run_as = credential("run_as")?;
        Ok(instance)
    }

    fn request(&self, action: &str, parameters: Value) -> Request {
        Request::new("call", json!({"action": action, "parameters": parameters, "role": self.role}))
    }

    /// Only an empty listing means gone: `InvalidInstanceId` can also be a missing permission.
    async fn check(&self) -> Result<()> {
        let filters = json!({"Filters": [{"Key": "InstanceIds", "Values": [self.id]}]});
        let listing = self.sdk.call(self.request("describe_instance_information", filters)).await;
        let listing =
            listing.map_err(|failure| failure.provisioning("find the instance in SSM"))?;
        let id = text::name(&self.id);
        match listing.value.pointer("/InstanceInformationList/0") {
            None => Err(Error::Gone(format!("instance '{id}' is not registered with SSM"))),
            Some(_)
                if matches!(
                    listing.text("/InstanceInformationList/0/PingStatus"),
                    "ConnectionLost" | "Inactive"
                ) =>
            {
                Err(Error::Provision(format!(
                    "instance '{id}' is offline in SSM; start it, or its agent"
                )))
            }
            Some(_) => Ok(()),
        }
    }

    fn script(&self, command: String) -> Result<String> {
        let script = match &self.run_as {
            Some(user) => {
                shell_command(&Program::new(["sudo", "-n", "-u", user, "sh", "-c", &command]).argv)?
            }
            None => command,
        };
        // SSM would replace {{ssm:name}} with a stored parameter, so no two braces may touch.
        if script.contains("{{") {
            return Ok(format!("eval '{}'", script.replace('\'', r"'\''").replace('{', "{''")));
        }
        Ok(script)
    }
}

impl Sandbox for Instance {
    fn id(&self) -> &str {
        &self.id
    }

    fn class_name(&self) -> &'static str {
        "EC2SSMEnvironment"
    }

    fn locate(&self, _: &str) -> Result<WorkspacePath> {
        Err(Error::capability(self.class_name(), "files"))
    }

    fn process(self: Arc<Self>, task: Task, limit: &Limit) -> Result<Box<dyn Process>> {
        let script = self.script(match task {
            Task::Code { language, source } if language == "python" => {
                shell_command(&Program::new(["python3", "-c", &source]).argv)?
            }
            Task::Code { language, .. } => return Err(unknown_language(self.as_ref(), &language)),
            Task::Command(command) => command,
            _ => return Err(Error::capability(self.class_name(), "files or package_install")),
        })?;
        // SSM keeps the limit too, so that a command does not outlive a worker that dies.
        let parameters = json!({
            "InstanceIds": [self.id],
            "DocumentName": "AWS-RunShellScript",
            "TimeoutSeconds": DELIVERY_SECONDS,
            "Parameters": {"commands": [script], "executionTimeout": [whole_seconds(limit.seconds()).to_string()]},
        });
        Ok(Box::new(Invocation {
            instance: self,
            parameters,
            sending: None,
            command_id: None,
            is_lost: false,
        }))
    }
}

struct Invocation {
    instance: Arc<Instance>,
    parameters: Value,
    /// Kept here so that a kill can wait for the id of a command that is being sent.
    sending: Option<Pending>,
    /// Set while the command may be running.
    command_id: Option<String>,
    /// Whether the command may have been sent without our learning its id.
    is_lost: bool,
}

impl Invocation {
    async fn finish_sending(&mut self) -> Result<(), Failure> {
        if let Some(sending) = &mut self.sending {
            let sent = sending.finish(CONTROL_TIMEOUT).await;
            self.sending = None;
            // Only a refusal shows that the command did not go out.
            self.is_lost = sent
                .as_ref()
                .is_err_and(|failure| matches!(failure.status, None | Some(408 | 500..)));
            self.command_id = Some(sent?.text("/Command/CommandId").to_owned());
        }
        Ok(())
    }

    /// Polls until the status is final, which `Cancelling` is not.
    async fn outcome(&mut self) -> Result<Reply, Failure> {
        let mut pause = FIRST_PAUSE;
        loop {
            tokio::time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
            let ids = json!({"CommandId": self.command_id, "InstanceId": self.instance.id});
            match self.instance.sdk.call(self.instance.request("get_command_invocation", ids)).await
            {
                Ok(reply)
                    if matches!(
                        reply.text("/Status"),
                        "Success" | "Failed" | "Cancelled" | "TimedOut"
                    ) =>
                {
                    self.command_id = None;
                    return Ok(reply);
                }
                Err(failure) if !is_transient(&failure) => return Err(failure),
                _ => {}
            }
        }
    }
}

fn is_transient(failure: &Failure) -> bool {
    matches!(failure.code.as_deref(), None | Some("InvocationDoesNotExist" | "ThrottlingException"))
        || failure.status.is_some_and(|status| matches!(status, 408 | 429 | 500..))
}

#[async_trait]
impl Process for Invocation {
    async fn run(&mut self, output: &mut Output) -> Result<Exit> {
        self.sending = Some(
            self.instance.sdk.start(self.instance.request("send_command", self.parameters.take())),
        );
        if let Err(failure) = self.finish_sending().await {
            return Err(match self.instance.check().await {
                Err(gone @ Error::Gone(_)) => gone,
                _ if failure.is("ReadTimeoutError") || failure.status == Some(408) => {
                    Error::timeout(failure.cause)
                }
                _ => failure.during("send the command"),
            });
        }
        let reply = self.outcome().await.map_err(|failure| failure.during("follow the command"))?;
        let mut was_cut = false;
        for (stream, field, limit) in STREAMS {
            output.write(stream, reply.text(field).as_bytes())?;
            was_cut |= reply.text(field).len() >= limit
                || reply.text(field).trim_end().ends_with("truncated---");
        }
        match (reply.text("/Status"), reply.exit_code("/ResponseCode")) {
            ("TimedOut", _) => Err(Error::timeout(None)),
            ("Success" | "Failed", Some(code @ 0..)) => Ok(Exit {
                code,
                notice: was_cut.then(|| {
                    "output truncated: SSM keeps only the first 24,000 characters of stdout and 8,000 of \
                     stderr; redirect it to a file and read the end"
                        .into()
                }),
            }),
            (status, _) => Err(Error::Backend(text::detail(&format!(
                "the command did not run to its end: {status} {}",
                reply.text("/StatusDetails")
            )))),
        }
    }

    async fn kill(&mut self) -> Kill {
        if self.is_lost {
            return Kill::Unconfirmed("SSM gave no id for the command".into());
        }
        let cancelled = async {
            self.finish_sending().await?;
            if let Some(command_id) = &self.command_id {
                let ids = json!({"CommandId": command_id, "InstanceIds": [self.instance.id]});
                self.instance.sdk.call(self.instance.request("cancel_command", ids)).await?;
                self.outcome().await?;
            }
            Ok(())
        };
        cancelled.await.map_or_else(
            |failure: Failure| Kill::Unconfirmed(failure.to_string()),
            |()| Kill::Confirmed,
        )
    }
}
