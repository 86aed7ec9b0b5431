// A real OpenID provider on loopback. Each client's id is JSON with the claims of its tokens.
// Usage: node provider.js PORT KEY_ID CLIENT_ID...

const { generateKeyPairSync } = require("node:crypto");
const { Provider } = require("oidc-provider");

const [port, kid, ...ids] = process.argv.slice(2);
const { privateKey } = generateKeyPairSync("rsa", { modulusLength: 2048 });

new Provider(`http://127.0.0.1:${port}`, {
  jwks: { keys: [{ ...privateKey.export({ format: "jwk" }), kid }] },
  clients: ids.map((client_id) => ({
    client_id,
    client_secret: "secret",
    token_endpoint_auth_method: "client_secret_post",
    grant_types: ["client_credentials"],
    redirect_uris: [],
    response_types: [],
  })),
  features: {
    clientCredentials: { enabled: true },
    devInteractions: { enabled: false },
    resourceIndicators: {
      getResourceServerInfo: (_, audience) => ({ audience, scope: "", accessTokenFormat: "jwt" }),
    },
  },
  extraTokenClaims: (_, token) => JSON.parse(token.clientId),
}).listen(port, "127.0.0.1");
