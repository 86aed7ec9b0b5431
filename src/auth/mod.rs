//! Who is calling and what they may touch.
//!
//! A [`Scope`] is the proof of both, and only this module can make one.

mod grant;
mod keys;
mod scope;
mod signing;

pub use grant::{Grant, Role};
pub use keys::{Authenticator, KeyInfo, NewKey};
pub use scope::{Scope, denied};
pub use signing::signing_key;
