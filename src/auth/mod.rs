//! Authentication and authorization: who is calling, and what they may do.
//!
//! [`Authenticator`] turns an API key, a token or an OIDC JWT into a [`Scope`]. Only this module
//! can construct one, so holding a `Scope` shows that the caller was authenticated.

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
