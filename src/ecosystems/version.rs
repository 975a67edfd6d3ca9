//! A version of any ecosystem, parsed once so that it can be compared many times.

use std::any::Any;
use std::cmp::Ordering;

/// A parsed version. Those of different ecosystems have no order.
pub struct Version(Box<dyn Ordered>);

trait Ordered: Any + Send + Sync {
    fn compare(&self, other: &dyn Any) -> Option<Ordering>;
}

impl<T: Ord + Any + Send + Sync> Ordered for T {
    fn compare(&self, other: &dyn Any) -> Option<Ordering> {
        other.downcast_ref().map(|other| self.cmp(other))
    }
}

impl Version {
    /// Wraps an ecosystem's own type.
    pub fn new(parsed: impl Ord + Any + Send + Sync) -> Self {
        Self(Box::new(parsed))
    }
}

impl PartialEq for Version {
    fn eq(&self, other: &Self) -> bool {
        self.partial_cmp(other) == Some(Ordering::Equal)
    }
}

impl PartialOrd for Version {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        self.0.compare(other.0.as_ref())
    }
}
