// Requests to the server. URLs are relative, so that a proxy may serve the page under a prefix.

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

const CONNECTION_MESSAGE = "the server does not answer; check that it is still running";

/** Return the response as a Blob. `body` is a Blob, or else a value to send as JSON. */
export function requestBlob(method, path, { body, signal, onUploadProgress } = {}) {
  // XMLHttpRequest, since fetch does not report the progress of an upload.
  const request = new XMLHttpRequest();
  const { promise, resolve, reject } = Promise.withResolvers();
  request.open(method, path);
  request.responseType = "blob";
  if (sessionStorage.token) request.setRequestHeader("Authorization", `Bearer ${sessionStorage.token}`);
  if (body) request.setRequestHeader("Content-Type", body instanceof Blob ? "application/octet-stream" : "application/json");
  request.upload.onprogress = (event) => onUploadProgress?.(event.loaded / event.total);
  request.onerror = () => reject(new ApiError(CONNECTION_MESSAGE, 0));
  request.onabort = () => reject(signal.reason);
  request.onload = async () => {
    if (request.status < 300) return resolve(request.response);
    // A proxy's error page is not JSON.
    const error = await request.response.text().then(JSON.parse).catch(() => ({}));
    reject(new ApiError(error.detail ?? `the server answered with status ${request.status}`, request.status));
  };
  signal?.addEventListener("abort", () => request.abort());
  request.send(body instanceof Blob || !body ? body : JSON.stringify(body));
  return promise;
}

export async function requestJson(method, path, options) {
  return JSON.parse(await (await requestBlob(method, path, options)).text());
}
