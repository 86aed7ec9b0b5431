//! Who is calling and what they may touch.
//!
//! A [`Scope`] is the proof of both, and only this module can make one.

mod authenticator;
mod grant;
mod key_info;
mod new_key;
mod oidc;
mod scope;
mod signing;
mod templates;
mod tokens;

pub use authenticator::Authenticator;
pub use grant::{Grant, Role};
pub use key_info::KeyInfo;
pub use new_key::NewKey;
pub use oidc::OidcOptions;
pub use scope::{Proof, Scope, denied};
pub use signing::signing_key;
pub use tokens::NewToken;
