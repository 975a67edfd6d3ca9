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
use crate::error::{Error, ErrorCode, Result};
use crate::exec::{Exit, Kill, Limit, Output, Process, Program, Stream};
use crate::notice::{Code, Notices};
use crate::policy::Capabilities;
use crate::policy::paths::WorkspacePath;
use crate::providers::{
    Access, Attached, Backend, Principal, Provider, Sandbox, Task, cancellable, unknown_language,
};
use crate::text;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const THROTTLE_PAUSES: [Duration; 4] = [
    Duration::from_millis(200),
    Duration::from_millis(500),
    Duration::from_secs(1),
    Duration::from_secs(2),
];
/// To SSM this exit code means "reboot the instance and run the script again", so another stands in for it.
const REBOOT: i32 = 194;
const NOT_REBOOT: i32 = 195;
const REBOOT_NOTE: &str = "ak-sandbox: the exit code was 194";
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
    declares: |_| Capabilities {
        files: false,
        provisions: false,
        attaches_external: true,
        principal_user: true,
        ..Capabilities::basic("none")
    },
    can_limit_resources: || true,
    has_own_env: false,
    has_builds: false,
    has_jobs: false,
    has_proxy: false,
    gaps: |_, _| Vec::new(),
    claims: |_, _| Vec::new(),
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
        Err(ErrorCode::BadConfig
            .error("ec2_ssm only attaches")
            .with_hint("set ec2_ssm.attach_to to an instance's id"))
    }

    async fn attach(
        &self,
        id: &str,
        access: &Access,
        cancel: &CancellationToken,
    ) -> Result<Attached> {
        let instance = Instance::new(id, self.sdk.clone(), &access.principal)?;
        cancellable(cancel, instance.check()).await?;
        Ok(Attached::from(Arc::new(instance) as Arc<dyn Sandbox>))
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
            Some(_) => Err(ErrorCode::Identity
                .error(format!("the principal's credentials['{key}'] must be a string"))),
        };
        let role = credential("role_arn")?.ok_or_else(|| {
            ErrorCode::Identity
                .error("ec2_ssm in user mode needs credentials['role_arn'] on the principal")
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

    /// Makes a request that runs nothing, again if it is throttled.
    async fn call(&self, action: &str, parameters: Value) -> Result<Reply, Failure> {
        for pause in THROTTLE_PAUSES {
            match self.sdk.call(self.request(action, parameters.clone())).await {
                Err(failure) if is_throttled(&failure) => tokio::time::sleep(pause).await,
                outcome => return outcome,
            }
        }
        self.sdk.call(self.request(action, parameters)).await
    }

    /// Only an empty listing means gone: `InvalidInstanceId` can also be a missing permission.
    async fn check(&self) -> Result<()> {
        let filters = json!({"Filters": [{"Key": "InstanceIds", "Values": [self.id]}]});
        let listing = self.call("describe_instance_information", filters).await;
        let listing =
            listing.map_err(|failure| failure.provisioning("find the instance in SSM"))?;
        let id = text::name(&self.id);
        match listing.value.pointer("/InstanceInformationList/0") {
            None => {
                Err(ErrorCode::Gone.error(format!("instance '{id}' is not registered with SSM")))
            }
            Some(_)
                if matches!(
                    listing.text("/InstanceInformationList/0/PingStatus"),
                    "ConnectionLost" | "Inactive"
                ) =>
            {
                Err(ErrorCode::NotStarted
                    .error(format!("instance '{id}' is offline in SSM"))
                    .with_hint("start it, or its agent"))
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
        let quoted = shell_command(std::slice::from_ref(&script))?;
        let run = match script.strip_prefix("#!").and_then(|rest| rest.lines().next()) {
            Some(interpreter) => format!("{interpreter} -c {quoted}"),
            None => format!("eval {quoted}"),
        };
        let script = format!(
            "({run}\n); code=$?; [ $code != {REBOOT} ] || {{ echo '{REBOOT_NOTE}'; echo '{REBOOT_NOTE}' >&2; code={NOT_REBOOT}; }}; exit $code"
        );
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
            Task::Job { .. } => return Err(crate::providers::no_jobs(self.as_ref())),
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

/// `text` before our note of the exit code, if it has that. SSM adds its own words after it.
fn without_note(text: &str) -> Option<&str> {
    text.rsplit_once(REBOOT_NOTE).map(|(before, _)| before)
}

/// A throttled request was not carried out, so it is safe to make again.
fn is_throttled(failure: &Failure) -> bool {
    failure.status == Some(429)
        || failure.code.as_deref().is_some_and(|code| code.starts_with("Throttling"))
}

fn is_transient(failure: &Failure) -> bool {
    matches!(failure.code.as_deref(), None | Some("InvocationDoesNotExist" | "ThrottlingException"))
        || failure.status.is_some_and(|status| matches!(status, 408 | 429 | 500..))
}

#[async_trait]
impl Process for Invocation {
    async fn run(&mut self, output: &mut Output) -> Result<Exit> {
        let mut pauses = THROTTLE_PAUSES.into_iter();
        let sent = loop {
            self.sending = Some(
                self.instance
                    .sdk
                    .start(self.instance.request("send_command", self.parameters.clone())),
            );
            match (self.finish_sending().await, pauses.next()) {
                (Err(failure), Some(pause)) if is_throttled(&failure) => {
                    tokio::time::sleep(pause).await
                }
                (sent, _) => break sent,
            }
        };
        if let Err(failure) = sent {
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
            let text = reply.text(field);
            output.write(stream, without_note(text).unwrap_or(text).as_bytes())?;
            was_cut |= reply.text(field).len() >= limit
                || reply.text(field).trim_end().ends_with("truncated---");
        }
        // The note is on both streams, since either may have been cut.
        let has_note =
            STREAMS.iter().any(|(_, field, _)| without_note(reply.text(field)).is_some());
        match (reply.text("/Status"), reply.exit_code("/ResponseCode")) {
            ("TimedOut", _) => Err(Error::timeout(None)),
            ("Success" | "Failed", Some(code @ 0..)) => Ok(Exit {
                code: if code == NOT_REBOOT && has_note { REBOOT } else { code },
                notices: Notices::from_iter(was_cut.then(|| {
                    Code::OutputTruncated.saying("output truncated: SSM keeps only the first 24,000 characters of stdout and 8,000 of \
                     stderr; redirect it to a file and read the end")
                })),
            }),
            (status, _) => Err(ErrorCode::BackendFailed.error(text::detail(&format!(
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
                self.instance.call("cancel_command", ids).await?;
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
