/** Calls the Penstock rate-limit service. */

export type { Call, Descriptor, Entries } from './call.js';
export { Client, type WaitOptions } from './client.js';
export { Decision, Denied, type LimitStatus } from './decision.js';
export { PenstockError, Refused, Unsettled } from './errors.js';
export { limit, usageOf } from './middleware.js';
export type { Logger, RetryBudget, Settings, Tls } from './settings.js';
export type { SettleState } from './settles.js';
export { Usage } from './usage.js';
