// Configures npm's oidc-provider on loopback. Its development pages take any login and any password.
// Arguments: the folder that it is installed in, the client's secret, then the redirect URIs.
import { generateKeyPairSync, randomUUID } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";
import { createRequire } from "node:module";
import { pathToFileURL } from "node:url";

const [folder, secret, ...redirects] = process.argv.slice(2);
const entry = createRequire(`${folder}/`).resolve("oidc-provider");
const { default: Provider } = await import(pathToFileURL(entry));

const server = createServer().listen(0, "127.0.0.1");
await once(server, "listening");
const issuer = `http://127.0.0.1:${server.address().port}`;
const { privateKey } = generateKeyPairSync("rsa", { modulusLength: 2048 });

const provider = new Provider(issuer, {
  clients: [{ client_id: "turnlog", client_secret: secret, redirect_uris: redirects }],
  jwks: { keys: [privateKey.export({ format: "jwk" })] },
  cookies: { keys: [randomUUID()] },
  pkce: { required: () => true },
  claims: { email: ["email", "email_verified"] },
  findAccount: (_, sub) => ({
    accountId: sub,
    claims: () => ({ sub, email: sub.replace("unverified:", ""), email_verified: !sub.startsWith("unverified:") }),
  }),
});
provider.use(async (context, next) => {
  context.set("content-security-policy", "default-src 'unsafe-inline'"); // its pages would load a web font
  await next();
});
server.on("request", provider.callback());
console.log(`issuer ${issuer}`);
process.stdin.resume().on("end", () => process.exit());
