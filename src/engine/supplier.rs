//! Where the engine gets sandboxes: from one of our providers, or by way of the bindings from another party's.

use std::sync::Arc;

use async_trait::async_trait;
use tokio_util::sync::CancellationToken;

use crate::admission::{Admitted, Call};
use crate::audit::AuditContext;
use crate::error::{Error, Result};
use crate::exec::Limit;
use crate::notice::Notices;
use crate::providers::Access;
use crate::session::{Caller, Reply, Session, Sessions};

/// What a supplier is told of the call that needs a sandbox.
#[derive(Clone)]
pub struct Need {
    /// As whom, and under what policy.
    pub access: Arc<Access>,
    /// Who asks.
    pub audit_context: AuditContext,
    /// Tells the work to clean up and end.
    pub cancel: CancellationToken,
}

/// One call for a handle to run.
#[derive(Clone)]
pub struct Order {
    /// The call.
    pub admitted: Admitted,
    /// Who makes it.
    pub caller: Caller,
    /// Whether an absolute path means itself.
    pub takes_path_as_given: bool,
    /// The seconds past the call's limit after which a handle that was told the limit is given up on.
    pub grace: f64,
    /// Tells the work to clean up and end.
    pub cancel: CancellationToken,
}

/// A provider, as the engine uses it.
#[async_trait]
pub trait Supplier: Send + Sync {
    /// Makes a sandbox.
    async fn create(&self, need: Need) -> Result<Arc<dyn Handle>>;

    /// Finds a sandbox again. [`Error::Gone`] means that it really no longer exists.
    async fn attach(&self, id: String, need: Need) -> Result<Arc<dyn Handle>>;

    /// The same, if that needs no wait.
    fn attach_now(&self, _id: &str, _need: &Need) -> Option<Arc<dyn Handle>> {
        None
    }

    /// Whether a sandbox is known to have been removed, without asking its backend.
    async fn has_gone(&self, _id: &str) -> bool {
        false
    }

    /// Removes a sandbox. One that does not exist is no error.
    async fn destroy(&self, id: String, need: Need) -> Result<()>;
}

/// A live sandbox, as the engine uses it.
#[async_trait]
pub trait Handle: Send + Sync {
    /// The id that [`Supplier::attach`] takes.
    fn id(&self) -> &str;

    /// Whether [`Self::take_notices`] may give any.
    fn has_notices(&self) -> bool;

    /// What was done to the sandbox that no result has told yet.
    async fn take_notices(&self) -> Notices;

    /// Runs a call. Gives `None` if the provider let it go on past its limit and the grace.
    async fn run(&self, order: Order) -> Result<Option<Reply>>;
}

#[async_trait]
impl Supplier for Arc<Sessions> {
    async fn create(&self, need: Need) -> Result<Arc<dyn Handle>> {
        let session =
            Sessions::create(Arc::clone(self), need.access, &need.audit_context, &need.cancel)
                .await?;
        Ok(Arc::new(OwnHandle { session, has_answered: true }))
    }

    async fn attach(&self, id: String, need: Need) -> Result<Arc<dyn Handle>> {
        let session =
            Sessions::attach(Arc::clone(self), &id, need.access, &need.audit_context, &need.cancel)
                .await?;
        Ok(Arc::new(OwnHandle { session, has_answered: true }))
    }

    fn attach_now(&self, id: &str, need: &Need) -> Option<Arc<dyn Handle>> {
        let session = Sessions::attach_now(Arc::clone(self), id, Arc::clone(&need.access))?;
        Some(Arc::new(OwnHandle { session, has_answered: false }))
    }

    async fn has_gone(&self, id: &str) -> bool {
        self.records().read(id).await.is_none()
    }

    async fn destroy(&self, id: String, need: Need) -> Result<()> {
        Sessions::destroy(self, &id, &need.audit_context).await
    }
}

struct OwnHandle {
    session: Session,
    /// If not, the call first attaches to it, which saves its caller a wait.
    has_answered: bool,
}

#[async_trait]
impl Handle for OwnHandle {
    fn id(&self) -> &str {
        self.session.id()
    }

    fn has_notices(&self) -> bool {
        self.session.has_notices()
    }

    async fn take_notices(&self) -> Notices {
        self.session.take_notices().await
    }

    async fn run(&self, order: Order) -> Result<Option<Reply>> {
        let Order { admitted, caller, takes_path_as_given, grace, cancel } = order;
        if let Call::UploadFile { path, .. } | Call::DownloadFile(path) = admitted.call()
            && takes_path_as_given
        {
            self.session.require_as_given(path)?;
        }
        let stop = cancel.child_token();
        let work = async {
            let session = match self.has_answered {
                true => self.session.clone(),
                false => self.session.attach_again(&caller.audit_context, &stop).await?,
            };
            session.call(&admitted, &caller, stop.clone()).await
        };
        tokio::pin!(work);
        let backstop = Limit::new(admitted.seconds().max(0.0) + grace, CancellationToken::new());
        if let Ok(reply) = backstop.run(&mut work).await {
            return reply.map(Some);
        }
        stop.cancel();
        match work.await {
            Err(Error::Cancelled) if !cancel.is_cancelled() => Ok(None),
            reply => reply.map(Some),
        }
    }
}
